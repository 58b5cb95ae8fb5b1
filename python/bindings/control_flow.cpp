// What a recording needs for numbers that depend on data, and for operators with bodies.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "dispatch/control_flow.h"
#include "dispatch/recording.h"
#include "ops/numbers/bodies.h"
#include "runtime/module.h"

namespace nb = nanobind;

namespace fusee {
namespace {

using Body = std::function<Helds(const Helds&)>;

/// `numbers` are those of a CheckFailed.
void make_guesser(Guesser* place, const std::vector<std::optional<int64_t>>& numbers) {
  Guesses known;
  for (int i = 0; i < std::ssize(numbers); ++i)
    if (const std::optional<int64_t>& number = numbers[i]) known[i] = {*number, true};
  new (place) Guesser(std::move(known));
}

void translate_check_failed(const std::exception_ptr& thrown, void* type) try {
  std::rethrow_exception(thrown);
} catch (const CheckFailed& failure) {
  const nb::object error = nb::handle(static_cast<PyObject*>(type))(failure.what());
  error.attr("numbers") = failure.numbers;
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

bool has_steps_beyond_cuts(Recording& recording) {
  return std::ranges::any_of(recording.graph().nodes,
                             [](const auto& node) { return node->is(Family::control) && node->op != Prim::cut; });
}

/// Gives a function that calls `record` within the recording that it is given first.
template <class Result, class... Arguments>
auto recorded(Result (*record)(Arguments...)) {
  return [record](Recording& recording, Arguments... arguments) {
    const TraceScope trace = recording.trace();
    return record(arguments...);
  };
}

}  // namespace

void bind_control_flow(nb::module_& module) {
  PyObject* check_failed = PyErr_NewException("fusee._native.CheckFailed", PyExc_ValueError, nullptr);
  module.attr("CheckFailed") = nb::handle(check_failed);
  nb::register_exception_translator(translate_check_failed, check_failed);
  nb::borrow<nb::class_<Program>>(module.attr("Program")).def_prop_ro("reads_numbers", reads_numbers);
  nb::class_<Guesser>(module, "Guesser")
      .def("__init__", make_guesser, nb::arg("numbers") = nb::list())
      .def("revise", [](Guesser& guesser, const Recording& failed) { return guesser.revise(failed.control_flow()); });
  nb::borrow<nb::class_<Recording>>(module.attr("Recording"))
      .def("__init__", [](Recording* place, DType default_float,
                          const Guesser& guesser) { new (place) Recording(default_float, guesser.guesses()); })
      .def_prop_ro("reads_numbers", [](const Recording& recording) { return recording.control_flow().reads_numbers(); })
      .def("depends_on_data", has_steps_beyond_cuts)
      .def("assert_that", recorded(+[](const Number& condition, const std::string& problem) {
             assert_that(margin_of(condition), problem);
           }))
      .def("cond", recorded(+[](const Held& condition, const Body& if_true, const Body& if_false) {
             return record_cond(condition, if_true, if_false);
           }))
      .def("while_loop", recorded(+[](const Helds& initial, const Body& goes_on, const Body& step) {
             return record_while_loop(initial, goes_on, step);
           }))
      .def("scan", recorded(+[](const Helds& initial, const Helds& sequences, const Body& step) {
             return record_scan(initial, sequences, step);
           }));
}

}  // namespace fusee
