#pragma once

#include <map>
#include <string>

#include "graph/graph.h"
#include "graph/sites.h"
#include "passes/freeze/freeze_weights.h"

namespace fusee {

struct PassOptions {
  /// Passes by name. Those that are not named run.
  std::map<std::string, bool> enabled;
  /// Checks the graph after every pass.
  bool verify = true;
  /// What is too large for e4m3 becomes its largest value. In older versions of PyTorch it becomes NaN.
  bool e4m3_saturates = true;
  bool runs_user_passes = true;
  /// A GPU must give the same bits at each call, as under `torch.use_deterministic_algorithms`.
  bool is_deterministic = false;
  Freezing freezing;
};

bool is_enabled(const std::string& name, const PassOptions& options);

bool is_built_in_pass(std::string_view name);

/// Throws, listing the valid names, if the options name a pass that does not exist.
void validate(const PassOptions& options);

/// Runs the passes in order. Afterwards only primitives that have kernels are left. Returns what `quantize` did.
/// Without `sites`, every operator gets its default algorithm.
std::vector<WeightNote> run_passes(Graph& graph, const Target& target, const PassOptions& options,
                                   Sites* sites = nullptr);

}  // namespace fusee
