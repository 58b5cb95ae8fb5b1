// Calibration, on the arguments that a compiled model's graphs get.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "calibrate/calibrator.h"
#include "compile/cache.h"
#include "pytorch.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using WeightState = std::tuple<std::vector<float>, std::optional<double>, bool>;
using CalibrationState = std::tuple<std::map<std::string, WeightState>, std::optional<double>>;

CalibrationState state_of(const Calibration& calibration) {
  std::map<std::string, WeightState> weights;
  for (const auto& [name, weight] : calibration.weights)
    weights[name] = {weight.factors, weight.harm, weight.stays_exact};
  return {weights, calibration.error};
}

void restore(Calibration* place, const CalibrationState& state) {
  new (place) Calibration{.error = std::get<1>(state)};
  for (const auto& [name, weight] : std::get<0>(state))
    place->weights[name] = std::make_from_tuple<CalibratedWeight>(weight);
}

/// The caller keeps `inputs` and `call_out` alive until it is done with the calibrator.
void observe(Calibrator& calibrator, size_t graph, std::vector<int64_t> sizes, const nb::list& inputs,
             nb::handle call_out, nb::handle dtypes) {
  GraphCall call{.sizes = std::move(sizes),
                 .team = {launch_on_openmp, PyTorch(nb::borrow<nb::list>(dtypes), -1).threads()}};
  for (const nb::handle tensor : inputs) call.inputs.push_back(PyTorch::address(tensor));
  call.call_out = [call_out, dtypes](const CallOut& step) {
    const WithGil locked;
    const PyTorch torch(nb::borrow<nb::list>(dtypes), -1);
    call_out(step.id, torch.describe(step.operands), torch.describe(step.results), step.integers,
             static_cast<int>(step.phase));
  };
  const WithoutGil unlocked;
  calibrator.observe(graph, std::move(call));
}

}  // namespace

void bind_calibrating(nb::module_& module) {
  using Unlocked = nb::call_guard<WithoutGil>;
  nb::class_<Calibration>(module, "Calibration")
      .def(nb::init<>())
      .def_ro("error", &Calibration::error)
      .def("apply_to",
           [](const Calibration& calibration, CompileOptions& options, const InputNames& names) {
             options.passes.freezing.calibrated = by_input(calibration, names);
           })
      .def("__getstate__", state_of)
      .def("__setstate__", restore);
  nb::class_<Calibrator>(module, "Calibrator")
      .def(nb::init<bool>(), nb::arg("measures"))
      .def(
          "add_graph",
          [](Calibrator& calibrator, const FinishedGraph& finished, const CompileOptions& options,
             const InputNames& names) { return calibrator.add_graph(*finished.graph, options, names); },
          Unlocked())
      .def("begin_example", &Calibrator::begin_example)
      .def("observe", observe)
      .def("end_example", &Calibrator::end_example)
      .def("finish", &Calibrator::finish, Unlocked());
  module.def("digest_of", [](nb::handle tensor, size_t bytes) {
    return digest_of({static_cast<const char*>(PyTorch::address(tensor)), bytes});
  });
}

}  // namespace fusee
