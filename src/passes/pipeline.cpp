#include "passes/pipeline.h"

#include <algorithm>
#include <set>

#include "core/counters.h"
#include "core/dump.h"
#include "core/error.h"
#include "core/function_ref.h"
#include "core/join.h"
#include "core/log.h"
#include "graph/text.h"
#include "passes/freeze/use_winograd.h"
#include "passes/lower/choose_layouts.h"
#include "passes/lower/lower_convolution.h"
#include "passes/lower/lower_repack.h"
#include "passes/lower/lower_scatter.h"
#include "passes/lower/order_additions.h"
#include "passes/lower/overflow_to_nan.h"
#include "passes/lower/split_reductions.h"
#include "passes/overlap_collectives.h"
#include "passes/recognize/recognize_attention.h"
#include "passes/recognize/recognize_gelu.h"
#include "passes/recognize/recognize_layer_norm.h"
#include "passes/recognize/recognize_rms_norm.h"
#include "passes/simplify/fold_constants.h"
#include "passes/simplify/merge_duplicates.h"
#include "passes/simplify/narrow_products.h"
#include "passes/simplify/reinplace.h"
#include "passes/simplify/remove_dead_code.h"
#include "passes/simplify/remove_noops.h"
#include "passes/user_passes.h"

namespace fusee {
namespace {

struct Pass {
  const char* name;
  int (*run)(Graph&);
  /// A primitive without a kernel that the pass replaces. Such a pass cannot be switched off.
  std::optional<Prim> lowers;
  /// What runs instead for a GPU.
  int (*run_for_gpu)(Graph&) = nullptr;
};

constexpr Pass simplifying[] = {
    // No other pass has to know it then.
    {"lower_repack", lower_repack, Prim::repack},
    // Folding compiles kernels, so it gets a graph with less to fold. Its results may be neutral operands in turn.
    {"remove_noops", remove_noops},
    {"fold_constants", fold_constants},
    {"remove_dead_code", remove_dead_code},
    {"remove_noops", remove_noops},
    // Patterns ask that a value used twice is one node.
    {"merge_duplicates", merge_duplicates},
    {"remove_dead_code", remove_dead_code},
};

// Users' passes run between the two lists: they see a tidy graph, and what they write is recognised like the rest.
// Then come these two, which need the convolutions whole.
constexpr const char* using_winograd = "use_winograd";
constexpr const char* packing_convolutions = "pack_convolutions";

constexpr Pass lowering[] = {
    // A layer norm is an RMS norm of the centred value, so the larger pattern goes first.
    {"recognize_layer_norm", recognize_layer_norm},
    {"recognize_rms_norm", recognize_rms_norm},
    {"recognize_gelu", recognize_gelu},
    {"recognize_attention", recognize_attention},
    // A dead reader of an input's old contents would keep a write from moving up.
    {"remove_dead_code", remove_dead_code},
    {"reinplace", reinplace},
    // The scatters that are left need a copy to write into.
    {"lower_scatter", lower_scatter, Prim::scatter},
    // These two hide the reductions and matmuls that the patterns look for.
    {"lower_convolution", lower_convolution, Prim::convolution, lower_gpu_convolution},
    {"split_reductions", split_reductions},
    // The patterns know only widened operands.
    {"narrow_products", narrow_factors, {}, narrow_products},
    {"remove_dead_code", remove_dead_code},
};

// Frozen weights are packed between these two lists, when the matmuls are final.
constexpr const char* merging_projections = "merge_projections";
constexpr const char* narrowing_activations = "narrow_activations";
constexpr Pass finishing[] = {
    // The passes above add views freely.
    {"remove_noops", remove_noops},
    {"merge_duplicates", merge_duplicates},
    {"remove_dead_code", remove_dead_code},
    // A layout suits a value's readers, so these must be final.
    {"choose_layouts", choose_layouts, {}, choose_gpu_layouts},
    // Any pass that adds nodes would put them in the way.
    {"overlap_collectives", overlap_collectives},
};

constexpr std::span<const Pass> pipeline[] = {simplifying, lowering, finishing};

/// Optimisations that can be switched off like passes. The last three are done before the passes, or when kernels are
/// planned.
constexpr std::string_view other_switches[] = {
    using_winograd,      packing_convolutions, merging_projections, narrowing_activations,
    "sequence_parallel", "collective_fusion",  "fuse_rows"};

}  // namespace

bool is_enabled(const std::string& name, const PassOptions& options) {
  const auto found = options.enabled.find(name);
  return found == options.enabled.end() || found->second;
}

namespace {

void verify_stage(const Graph& graph, std::string_view stage) {
  try {
    verify(graph);
  } catch (const Error& error) {
    fail("fusee: the graph is malformed after {}: {}", stage, error.what());
  }
}

/// Checks the graph whatever the pass says that it did.
int run_user_pass(const UserPass& pass, Graph& graph) {
  try {
    const int rewrites = pass.run(graph);
    verify(graph);
    return rewrites;
  } catch (const Error& error) {
    fail("fusee: the pass '{}' failed: {}", pass.name, error.what());
  }
}

}  // namespace

bool is_built_in_pass(std::string_view name) {
  return std::ranges::count(other_switches, name) > 0 ||
         std::ranges::any_of(pipeline, [&](auto passes) { return std::ranges::count(passes, name, &Pass::name) > 0; });
}

void validate(const PassOptions& options) {
  if (options.enabled.empty()) return;
  std::set<std::string> valid = user_pass_names();
  for (std::string_view name : other_switches) valid.emplace(name);
  for (const std::span<const Pass> passes : pipeline)
    for (const Pass& pass : passes)
      if (!pass.lowers) valid.insert(pass.name);
  for (const auto& [name, enabled] : options.enabled)
    require(valid.contains(name), "fusee: unknown pass '{}'. The valid ones are: {}", name, join(valid));
}

std::vector<WeightNote> run_passes(Graph& graph, const PassOptions& options) {
  validate(options);
  static std::atomic<int> graphs{0};
  Dump dump(fmt::format("graph{:03}", graphs++));
  const auto dump_stage = [&](const std::string& stage) {
    if (dump.is_on()) dump.write(stage + ".txt", to_text(graph));
  };
  if (options.verify) verify_stage(graph, "recording");
  dump_stage("recorded");
  if (!options.e4m3_saturates) overflow_to_nan(graph);
  const auto run = [&](const std::string& name, FunctionRef<int()> pass) {
    std::atomic<double>& total = counter("rewrites." + name);
    if (!is_enabled(name, options)) return;
    Stopwatch stopwatch;
    const int rewrites = pass();
    total += rewrites;
    log_line(
        fmt::format("{}: {} rewrites, {} nodes, {:.2f} ms", name, rewrites, graph.nodes.size(), stopwatch.lap() * 1e3));
    if (options.verify && rewrites > 0) verify_stage(graph, name);
    dump_stage(name);
  };
  const auto run_built_in = [&](const Pass& pass) {
    run(pass.name, [&] {
      const auto function = options.for_gpu && pass.run_for_gpu != nullptr ? pass.run_for_gpu : pass.run;
      const int rewrites = function != nullptr ? function(graph) : 0;
      // Dead as they are, the replaced nodes would reach the kernels if remove_dead_code were off.
      if (pass.lowers) std::erase_if(graph.nodes, [&](const auto& node) { return node->op == pass.lowers; });
      return rewrites;
    });
  };

  std::ranges::for_each(simplifying, run_built_in);
  for (const auto& pass : user_passes()) {
    if (!pass->run || !options.runs_user_passes) continue;
    run(pass->name, [&] { return run_user_pass(*pass, graph); });
    run_built_in({"remove_dead_code", remove_dead_code});
  }
  if (options.for_gpu && options.is_deterministic) run_built_in({"order_additions", order_additions});
  run(using_winograd, [&] { return use_winograd(graph, options.freezing, options.sites); });
  run(packing_convolutions, [&] { return lower_frozen_convolution(graph, options.freezing); });
  std::ranges::for_each(lowering, run_built_in);
  std::vector<WeightNote> notes;
  if (!options.freezing.inputs.empty()) {
    // Projections are merged if they read one node.
    for (const Pass& pass : std::span(finishing).first(3)) run_built_in(pass);
    run("freeze_weights",
        [&] { return freeze_weights(graph, options.freezing, is_enabled(merging_projections, options), notes); });
    if (options.freezing.rounds_activations) run_built_in({narrowing_activations, narrow_activations});
  }
  std::ranges::for_each(finishing, run_built_in);
  return notes;
}

}  // namespace fusee
