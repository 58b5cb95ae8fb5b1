#pragma once

#include <string>
#include <vector>

#include "backend/gpu/targets.h"
#include "graph/graph.h"
#include "passes/pipeline.h"
#include "runtime/program.h"

namespace fusee {

/// What tuning has found.
struct Schedules {
  /// Gives the choices for a site's key. If null, there are none.
  std::function<Choices(const std::string&)> look_up;
  /// Changes whenever any choice does.
  std::string digest;
};

struct CompileOptions {
  PassOptions passes;
  /// The instruction set. If empty, the best that the host has and FUSEE_CPU allows.
  std::string instruction_set;
  /// If set, the program is for this device instead.
  std::optional<gpu::DeviceTarget> gpu;
  /// If set, programs go through the cache, where this is a part of their key.
  std::optional<std::string> host_version;
  Schedules schedules;
  /// Whether cuBLASLt may round factors in f32 to TF32.
  bool allows_tf32 = false;
};

/// All that programs for these options assume of their device, as a part of a cache key.
std::string describe_target(const CompileOptions& options);

/// The instruction sets that this host can run, best first.
std::vector<std::string> instruction_sets();

/// The program's inputs are the graph's `input` nodes in order, and its outputs and sizes are the graph's.
Program compile(Graph graph, const CompileOptions& options);

}  // namespace fusee
