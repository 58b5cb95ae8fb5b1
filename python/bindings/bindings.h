#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "gil.h"

namespace fusee {

struct Graph;

/// A recording's graph, which can be compiled any number of times.
struct FinishedGraph {
  std::shared_ptr<const Graph> graph;
};

/// Raises what a signal's handler raises, as on Ctrl-C. The caller need not hold the interpreter's lock.
inline void heed_signals() {
  const WithGil locked;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

/// Sends the Python error that is being handled past the code that catches `std::exception`.
[[noreturn]] void rethrow_as_interrupt();

void bind_assumptions(nanobind::module_& module);
void bind_watching(nanobind::module_& module);
void bind_calibrating(nanobind::module_& module);
void bind_control_flow(nanobind::module_& module);
void bind_compiler(nanobind::module_& module, nanobind::handle unsupported);
void bind_compiling(nanobind::module_& module);
void bind_devices(nanobind::module_& module);
void bind_explaining(nanobind::module_& module);
void bind_generating(nanobind::module_& module);
void bind_library(nanobind::module_& module);
void bind_loaded_model(nanobind::module_& module);
void bind_measuring(nanobind::module_& module);
void bind_model_files(nanobind::module_& module);
void bind_options(nanobind::module_& module);
void bind_outputs(nanobind::module_& module);
void bind_packing(nanobind::module_& module);
void bind_recording(nanobind::module_& module);
void bind_rewrites(nanobind::module_& module);
void bind_runner(nanobind::module_& module);
void bind_signals();
void bind_strategies(nanobind::module_& module);
void bind_tuning(nanobind::module_& module);

}  // namespace fusee
