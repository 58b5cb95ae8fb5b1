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
#include "passes/freeze/approximate_activations.h"
#include "passes/freeze/fold_weights.h"
#include "passes/freeze/keep_bytes.h"
#include "passes/freeze/quantize_embeddings.h"
#include "passes/freeze/rescale_channels.h"
#include "passes/lower/choose_layouts.h"
#include "passes/lower/lower_convolution.h"
#include "passes/lower/lower_fft.h"
#include "passes/lower/lower_grouped_matmul.h"
#include "passes/lower/lower_repack.h"
#include "passes/lower/lower_scatter.h"
#include "passes/lower/lower_segment_reduce.h"
#include "passes/lower/lower_top_k.h"
#include "passes/lower/multiply_bytes.h"
#include "passes/lower/order_additions.h"
#include "passes/lower/overflow_to_nan.h"
#include "passes/lower/read_outputs.h"
#include "passes/lower/split_reductions.h"
#include "passes/overlap_collectives.h"
#include "passes/recognize/recognize_attention.h"
#include "passes/recognize/recognize_gelu.h"
#include "passes/recognize/recognize_layer_norm.h"
#include "passes/recognize/recognize_rms_norm.h"
#include "passes/rows/skip_dead_rows.h"
#include "passes/rows/zero_padding.h"
#include "passes/simplify/fold_constants.h"
#include "passes/simplify/merge_duplicates.h"
#include "passes/simplify/narrow_products.h"
#include "passes/simplify/reinplace.h"
#include "passes/simplify/remove_dead_code.h"
#include "passes/simplify/remove_noops.h"
#include "passes/user_passes.h"

namespace fusee {

struct Pipeline::Pass {
  const char* name;
  /// Returns the number of rewrites. Null marks the place of the users' passes.
  int (*run)(Graph&, Context&);
  /// If null, the pass always applies.
  bool (*applies)(const Context&) = nullptr;
  bool is_required = false;
  /// A primitive without a kernel that the pass replaces.
  std::optional<Prim> lowers;
};

namespace {

using Context = Pipeline::Context;
using Pass = Pipeline::Pass;

template <int (*on_cpu)(Graph&), int (*on_gpu)(Graph&) = on_cpu>
int plain(Graph& graph, Context& context) {
  return (context.target.is_gpu() ? on_gpu : on_cpu)(graph);
}

bool on_cpu(const Context& context) { return !context.target.is_gpu(); }
bool on_gpu(const Context& context) { return context.target.is_gpu(); }
bool freezes(const Context& context) { return !context.options.freezing.inputs.empty(); }
bool quantizes_to_integers(const Context& context) {
  return freezes(context) && context.options.freezing.format.starts_with("int");
}
bool is_calibrated(const Context& context) { return !context.options.freezing.calibrated.empty(); }
bool lacks_saturation(const Context& context) { return !context.options.e4m3_saturates; }
bool skips_padding(const Context& context) { return context.options.skips_padding; }
bool may_pack(const Context& context) { return on_cpu(context) && context.options.may_read_numbers; }
bool orders_gpu_sums(const Context& context) { return context.target.is_gpu() && context.options.is_deterministic; }

/// Whether the CPU multiplies in bf16 what is not quantised further: activations by such weights, and in attention.
bool rounds_activations(const Context& context) {
  const std::string& format = context.options.freezing.format;
  return freezes(context) && context.target.bf16_pairs != Target::Bf16Pairs::none &&
         (format == "bf16" || format.starts_with("int"));
}

constexpr const char* using_winograd = "use_winograd";
constexpr const char* packing_convolutions = "pack_convolutions";
constexpr const char* merging_projections = "merge_projections";

constexpr Pass early_passes[] = {
    {"overflow_to_nan", plain<overflow_to_nan>, lacks_saturation, true},
    // No other pass has to know it then.
    {"lower_repack", plain<lower_repack>, nullptr, true, Prim::repack},
    // Folding compiles kernels, so it gets a graph with less to fold. Its results may be neutral operands in turn.
    {"remove_noops", plain<remove_noops>},
    {"fold_constants", plain<fold_constants>},
    {"remove_dead_code", plain<remove_dead_code>},
    {"remove_noops", plain<remove_noops>},
    // Patterns ask that a value used twice is one node.
    {"merge_duplicates", plain<merge_duplicates>},
    {"remove_dead_code", plain<remove_dead_code>},

    // Users' passes see a tidy graph, and what they write is recognised like the rest.
    {"", nullptr, nullptr, true},
    // A layer norm is an RMS norm of the centred value, so the larger pattern goes first.
    {"recognize_layer_norm", plain<recognize_layer_norm>},
    {"recognize_rms_norm", plain<recognize_rms_norm>},
    {"recognize_gelu", plain<recognize_gelu>},
    {"recognize_attention", plain<recognize_attention>},

    // These follow rows through attention, and count each value's users.
    {"remove_dead_code", plain<remove_dead_code>},
    {"zero_padding", plain<zero_padding>, skips_padding, true},
    {"remove_dead_code", plain<remove_dead_code>, skips_padding},
    {"skip_dead_rows", plain<skip_dead_rows>},
    {"pack_tokens", [](Graph& graph, Context& in) { return pack_tokens(graph, in.padding); }, may_pack},
};

constexpr Pass late_passes[] = {
    {"lower_fft", [](Graph& graph, Context& in) { return lower_fft(graph, in.target); }, nullptr, true},
    {"lower_top_k", plain<lower_top_k>, on_gpu, true},
    // It makes scatters for the next two.
    {"lower_segment_reduce", plain<lower_segment_reduce>, on_gpu, true, Prim::segment_reduce},
    {"lower_scatter_reduce", plain<lower_scatter_reduce>, on_gpu, true},
    {"order_additions", plain<order_additions>, orders_gpu_sums, true},

    // A dead reader of an input's old contents would keep a write from moving up.
    {"remove_dead_code", plain<remove_dead_code>},
    {"reinplace", plain<reinplace>},
    // The scatters that are left need a copy to write into.
    {"lower_scatter", plain<lower_scatter>, nullptr, true, Prim::scatter},
    // It needs each convolution's channels as a dimension.
    {"rescale_channels", [](Graph& graph, Context& in) { return rescale_channels(graph, in.options.freezing); },
     is_calibrated},
    {"remove_dead_code", plain<remove_dead_code>, is_calibrated},
    // It takes convolutions whole.
    {"multiply_bytes", [](Graph& graph, Context& in) { return multiply_bytes(graph, in.options.freezing, in.target); },
     on_cpu},
    // This hides the matmuls that the patterns look for.
    {"lower_convolution",
     [](Graph& graph, Context& in) {
       return lower_convolution(graph, in.options.freezing, in.target, is_enabled(using_winograd, in.options),
                                in.sites);
     },
     nullptr, true},
    // The patterns know only widened operands.
    {"narrow_products", plain<narrow_factors, narrow_products>},
    {"remove_dead_code", plain<remove_dead_code>},

    // Weights are packed when the matmuls are final. Projections are merged if they read one node.
    {"remove_noops", plain<remove_noops>, freezes},
    {"merge_duplicates", plain<merge_duplicates>, freezes},
    {"remove_dead_code", plain<remove_dead_code>, freezes},
    // It has to see which layers have weights, and which tables they share.
    {"quantize_embeddings",
     [](Graph& graph, Context& in) { return quantize_embeddings(graph, in.options.freezing, in.notes); },
     quantizes_to_integers},
    {"freeze_weights",
     [](Graph& graph, Context& in) {
       return freeze_weights(
           graph, in.options.freezing, in.target,
           {is_enabled(merging_projections, in.options), is_enabled(packing_convolutions, in.options)}, in.notes);
     },
     freezes},
    {"lower_grouped_matmul", plain<lower_grouped_matmul>, nullptr, true, Prim::grouped_matmul},
    {"fold_weights", [](Graph& graph, Context& in) { return fold_weights(graph, in.options.freezing); }, freezes},
    {"approximate_activations", plain<approximate_activations>, freezes},
    {"narrow_activations", plain<narrow_activations>, rounds_activations},

    // The passes above add views freely.
    {"remove_noops", plain<remove_noops>},
    {"merge_duplicates", plain<merge_duplicates>},
    {"remove_dead_code", plain<remove_dead_code>},
    // Readers of one image now share its cells.
    {"keep_bytes", plain<keep_bytes>, freezes},
    // A layout suits a value's readers, so these must be final.
    {"choose_layouts", [](Graph& graph, Context& in) { return choose_layouts(graph, in.target); }},
    // How a reduction is best cut depends on its layout.
    {"split_reductions", [](Graph& graph, Context& in) { return split_reductions(graph, in.target); }},
    {"read_outputs", plain<read_outputs>, on_cpu},
    // Any pass that adds nodes would put them in the way.
    {"overlap_collectives", plain<overlap_collectives>},
};

/// Optimisations that can be switched off like passes, but are part of one, or are done before the passes or when
/// kernels are planned.
constexpr std::string_view other_switches[] = {using_winograd,      packing_convolutions, merging_projections,
                                               "sequence_parallel", "collective_fusion",  "fuse_rows"};

}  // namespace

bool is_enabled(const std::string& name, const PassOptions& options) {
  const auto found = options.enabled.find(name);
  return found == options.enabled.end() || found->second;
}

namespace {

std::string next_graph_name() {
  static std::atomic<int> graphs{0};
  return fmt::format("graph{:03}", graphs++);
}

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
  return std::ranges::count(other_switches, name) > 0 || std::ranges::count(early_passes, name, &Pass::name) > 0 ||
         std::ranges::count(late_passes, name, &Pass::name) > 0;
}

void validate(const PassOptions& options) {
  if (options.enabled.empty()) return;
  std::set<std::string> valid = user_pass_names();
  for (std::string_view name : other_switches) valid.emplace(name);
  for (const std::span<const Pass> passes : {std::span<const Pass>(early_passes), std::span<const Pass>(late_passes)})
    for (const Pass& pass : passes)
      if (!pass.is_required) valid.insert(pass.name);
  for (const auto& [name, enabled] : options.enabled)
    require(valid.contains(name), "fusee: unknown pass '{}'. The valid ones are: {}", name, join(valid));
}

Pipeline::Pipeline(Graph& graph, const Target& target, const PassOptions& options, Sites* sites)
    : graph_(graph), context_{target, options, sites}, dump_(next_graph_name()) {
  validate(options);
  if (options.verify) verify_stage(graph, "recording");
  dump("recorded");
}

PaddingReport Pipeline::run_early_passes() {
  if (!context_.options.is_packed) run(early_passes);
  return context_.padding;
}

std::vector<WeightNote> Pipeline::run_late_passes() {
  run(late_passes);
  return std::move(context_.notes);
}

void Pipeline::run(std::span<const Pass> passes) {
  for (const Pass& pass : passes) {
    if (pass.applies != nullptr && !pass.applies(context_)) continue;
    if (pass.run != nullptr) {
      run(pass.name, [&] {
        const int rewrites = pass.run(graph_, context_);
        // Dead as they are, the replaced nodes would reach the kernels if remove_dead_code were off.
        if (pass.lowers) std::erase_if(graph_.nodes, [&](const auto& node) { return node->op == pass.lowers; });
        return rewrites;
      });
      continue;
    }
    for (const auto& users : user_passes()) {
      if (!users->run || !context_.options.runs_user_passes) continue;
      run(users->name, [&] { return run_user_pass(*users, graph_); });
      run("remove_dead_code", [&] { return remove_dead_code(graph_); });
    }
  }
}

void Pipeline::run(const std::string& name, FunctionRef<int()> pass) {
  std::atomic<double>& total = counter("rewrites." + name);
  if (!is_enabled(name, context_.options)) return;
  Stopwatch stopwatch;
  const int rewrites = pass();
  total += rewrites;
  log_line(
      fmt::format("{}: {} rewrites, {} nodes, {:.2f} ms", name, rewrites, graph_.nodes.size(), stopwatch.lap() * 1e3));
  if (context_.options.verify && rewrites > 0) verify_stage(graph_, name);
  dump(name);
}

void Pipeline::dump(const std::string& stage) {
  if (dump_.is_on()) dump_.write(stage + ".txt", to_text(graph_));
}

std::vector<WeightNote> run_passes(Graph& graph, const Target& target, PassOptions options, Sites* sites) {
  options.may_read_numbers = false;
  Pipeline pipeline(graph, target, options, sites);
  pipeline.run_early_passes();
  return pipeline.run_late_passes();
}

}  // namespace fusee
