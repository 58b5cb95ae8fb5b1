#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace fusee {

struct Graph;

/// A recording's graph, which can be compiled any number of times.
struct FinishedGraph {
  std::shared_ptr<const Graph> graph;
};

void bind_assumptions(nanobind::module_& module);
void bind_compiling(nanobind::module_& module);
void bind_decoding(nanobind::module_& module);
void bind_devices(nanobind::module_& module);
void bind_explaining(nanobind::module_& module);
void bind_library(nanobind::module_& module);
void bind_model_files(nanobind::module_& module);
void bind_recording(nanobind::module_& module);
void bind_rewrites(nanobind::module_& module);
void bind_runner(nanobind::module_& module);

}  // namespace fusee
