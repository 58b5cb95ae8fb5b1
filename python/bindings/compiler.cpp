// The part of the extension module that `fusee-runtime` lacks.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "compile/compile.h"
#include "compile/cpu/dispatch_key.h"
#include "ops/operators.h"
#include "trees.h"
#include "watch.h"

namespace nb = nanobind;

void fusee::bind_compiler(nb::module_& module, nb::handle unsupported) {
  register_cpu_key();
  const nb::exception<NeedsNumber> needs_number(module, "NeedsNumber", unsupported);
  module.def("instruction_sets", instruction_sets);
  module.def("schemas", [] { return operators().schemas(); });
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
  bind_library(module);
  bind_rewrites(module);
  bind_runner(module);
  bind_options(module);
  bind_outputs(module);
  bind_packing(module);
  bind_strategies(module);
  bind_explaining(module);
#ifndef FUSEE_WITHOUT_FILES
  bind_tuning(module);
  bind_model_files(module);
#endif
  bind_control_flow(module);
}
