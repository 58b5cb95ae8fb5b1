// What `fusee.explain` asks about a program and about the machine.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compile/ceilings.h"
#include "core/error.h"
#include "runtime/footprint.h"

namespace nb = nanobind;

namespace fusee {
namespace {

Team team_of(int threads) {
  require(threads >= 1, "a measurement needs at least one thread");
  return {launch_on_openmp, threads};
}

}  // namespace

void bind_explaining(nb::module_& module) {
  nb::class_<Note>(module, "Note")
      .def_ro("operation", &Note::operation)
      .def_ro("sizes", &Note::sizes)
      .def_ro("dtype", &Note::dtype)
      .def_ro("origins", &Note::origins)
      .def_ro("flops", &Note::flops)
      .def_ro("computes_in_f64", &Note::computes_in_f64)
      .def_ro("input_bytes", &Note::input_bytes)
      .def_ro("other_bytes", &Note::other_bytes)
      .def_ro("call_out", &Note::call_out);
  nb::class_<Footprint>(module, "Footprint")
      .def_ro("inputs", &Footprint::inputs)
      .def_ro("outputs", &Footprint::outputs)
      .def_ro("constants", &Footprint::constants)
      .def_ro("temporaries", &Footprint::temporaries)
      .def_ro("arena", &Footprint::arena)
      .def_ro("alive", &Footprint::alive);

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def(
      "measure_flops_per_second", [](int threads) { return measure_flops_per_second(team_of(threads)); }, unlocked);
  module.def(
      "measure_bytes_per_second",
      [](int64_t bytes, int threads) { return measure_bytes_per_second(bytes, team_of(threads)); }, unlocked);
}

}  // namespace fusee
