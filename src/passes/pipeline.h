#pragma once

#include <map>
#include <string>

#include "core/dump.h"
#include "graph/graph.h"
#include "graph/sites.h"
#include "passes/freeze/freeze_weights.h"
#include "passes/rows/pack_tokens.h"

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
  /// Results are zeros at the positions that attention's masks hide.
  bool skips_padding = false;
  /// Whether the graph may get a `read`. A module's part must not.
  bool may_read_numbers = true;
  /// The graph is a part of one that `pack_tokens` has rewritten, and so has had the early passes.
  bool is_packed = false;
  Freezing freezing;
};

bool is_enabled(const std::string& name, const PassOptions& options);

bool is_built_in_pass(std::string_view name);

/// Throws, listing the valid names, if the options name a pass that does not exist.
void validate(const PassOptions& options);

/// Runs the passes in order, in two halves. Its arguments outlive it.
class Pipeline {
 public:
  /// Without `sites`, every operator gets its default algorithm.
  Pipeline(Graph& graph, const Target& target, const PassOptions& options, Sites* sites = nullptr);

  /// Simplifies, recognises, and skips rows. If it packs a batch, the graph has to be split before it can go on.
  PaddingReport run_early_passes();
  /// Afterwards only primitives that have kernels are left. Returns what `quantize` did.
  std::vector<WeightNote> run_late_passes();

  /// What a pass may depend on or report, beside its graph.
  struct Context {
    const Target& target;
    const PassOptions& options;
    Sites* sites = nullptr;
    std::vector<WeightNote> notes;
    PaddingReport padding;
  };
  struct Pass;

 private:
  void run(std::span<const Pass> passes);
  void run(const std::string& name, FunctionRef<int()> pass);
  void dump(const std::string& stage);

  Graph& graph_;
  Context context_;
  Dump dump_;
};

/// Runs both halves, but packs no batch.
std::vector<WeightNote> run_passes(Graph& graph, const Target& target, PassOptions options, Sites* sites = nullptr);

}  // namespace fusee
