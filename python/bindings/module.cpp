#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compile/compile.h"
#include "compile/cpu/dispatch_key.h"
#include "core/counters.h"
#include "core/log.h"
#include "ops/operators.h"
#include "trees.h"
#include "watch.h"

namespace nb = nanobind;
using namespace fusee;

namespace {

nb::dict counters() {
  nb::dict totals;
  for (const auto& [name, total] : read_counters())
    totals[nb::cast(name)] = name.ends_with("seconds") ? nb::cast(total) : nb::cast(static_cast<int64_t>(total));
  return totals;
}

}  // namespace

NB_MODULE(_native, module) {
  // Dynamo's caches keep compiled graphs alive until the interpreter is gone.
  nb::set_leak_warnings(false);
  register_cpu_key();

  // Translators are tried newest first, so a derived exception comes after its base.
  const nb::exception<Unsupported> unsupported(module, "Unsupported", PyExc_RuntimeError);
  const nb::exception<NeedsNumber> needs_number(module, "NeedsNumber", unsupported);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    const auto raise_as_value_error = [](std::string_view message) {
      const nb::object text = nb::steal(PyUnicode_DecodeFSDefaultAndSize(message.data(), std::ssize(message)));
      PyErr_SetObject(PyExc_ValueError, text.ptr());
    };
    try {
      std::rethrow_exception(thrown);
    } catch (const IndexOutOfRange& error) {
      PyErr_SetString(PyExc_IndexError, error.what());
    } catch (const BadFile& error) {
      raise_as_value_error(error.what());
    } catch (const BadInput& error) {
      raise_as_value_error(error.what());
    }
  });

  module.def("instruction_sets", instruction_sets);
  module.def("schemas", [] { return operators().schemas(); });
  module.def("counters", counters, "This process's running totals.");
  module.def("count", [](const std::string& name, double amount) { counter(name) += amount; });
  module.def("log", [](const std::string& message) { log_line(message); });
  bind_signals();
  bind_devices(module);
  bind_recording(module);
  bind_compiling(module);
  bind_calibrating(module);
  bind_assumptions(module);
  bind_watching(module);
  bind_watch(module);
  bind_snapshot(module);
  bind_trees(module);
  bind_transcript(module);
  bind_generating(module);
  bind_library(module);
  bind_rewrites(module);
  bind_runner(module);
  bind_options(module);
  bind_outputs(module);
  bind_packing(module);
  bind_strategies(module);
  bind_explaining(module);
#ifdef FUSEE_WITHOUT_FILES
  module.def("__getattr__", [](const std::string& name) {
    throw nb::attribute_error(("fusee: this build lacks " + name +
                               ". With FUSEE_FILES=OFF or FUSEE_CACHE=OFF there are no files, tuning or measuring.")
                                  .c_str());
  });
#else
  bind_measuring(module);
  bind_tuning(module);
  bind_model_files(module);
  bind_loaded_model(module);
#endif
  bind_control_flow(module);
}
