#include "compile/compile.h"

#include <fmt/core.h>

#include "backend/cpu/targets.h"
#include "compile/cache.h"
#include "compile/compile_module.h"
#include "compile/cpu/dispatch_key.h"
#include "compile/cpu/program.h"
#include "compile/gpu/program.h"
#include "compile/memory_plan.h"
#include "compile/split_module.h"
#include "compile/stages.h"
#include "core/counters.h"
#include "core/environment.h"
#include "core/error.h"
#include "core/fork_safety.h"
#include "core/join.h"
#include "core/log.h"
#include "format/encoding.h"
#include "graph/spans.h"
#include "graph/specialize.h"
#include "graph/text.h"
#include "passes/user_passes.h"
#include "runtime/cpu/processor.h"

namespace fusee {
namespace {

cpu::InstructionSet instruction_set_for(const CompileOptions& options) {
  return options.instruction_set.empty() ? cpu::default_instruction_set()
                                         : cpu::instruction_set_named(options.instruction_set);
}

Target target_of(const CompileOptions& options) {
  return options.gpu ? options.gpu->target : instruction_set_for(options).target;
}

CacheKey key_for(const Graph& graph, const CompileOptions& options) {
  // Errors name these lines.
  std::string origins;
  for (const auto& node : graph.nodes) origins += (node->origin ? *node->origin : "") + '\n';
  const PassOptions& passes = options.passes;
  const auto listed = [](const std::vector<size_t>& inputs) {
    return join(inputs, [](size_t input) { return std::to_string(input); });
  };
  const Freezing& freezing = passes.freezing;
  std::string settings =
      fmt::format("{} {} [{}] [{}] [{}]\n", passes.e4m3_saturates, freezing.format, listed(freezing.inputs),
                  listed(freezing.non_parameters), listed(freezing.kept_exact));
  settings += fmt::format("{} {}\n", passes.skips_padding, passes.may_read_numbers);
  if (!freezing.spends_spare_bits) settings += "no spare bits\n";
  for (const auto& [input, weight] : freezing.calibrated)
    settings += fmt::format(
        "{} {} {} {}\n", input, weight.harm.value_or(-1), weight.stays_exact,
        digest_of({reinterpret_cast<const char*>(weight.factors.data()), weight.factors.size() * sizeof(float)}));
  if (options.gpu) settings += fmt::format("{} {}\n", passes.is_deterministic, options.allows_tf32);
  for (const auto& [name, enabled] : passes.enabled) settings += fmt::format("{} {}\n", name, enabled);
  for (const Packing& packing : graph.packings) settings += packing.recipe + listed(packing.sources);
  return {{"graph", to_text(graph)},
          {"the source lines", origins},
          {"the options", settings},
          {"PyTorch's version", *options.host_version},
          {"the device", describe_target(options)}};
}

/// No pass sees such a graph whole, so its padding is computed.
Program compile_padded_module(const Graph& graph, const CompileOptions& options) {
  const Node& split = **std::ranges::find_if(graph.nodes, [](const auto& node) { return node->is(Family::control); });
  const std::string cause = split.op == Prim::cut ? "the graph is cut into pieces"
                                                  : fmt::format("a size or a branch depends on data in {}",
                                                                split.origin ? *split.origin : "this graph");
  require(!options.passes.skips_padding, "fusee: skip_padding cannot find the padding, since {}. Compile without it.",
          cause);
  Program program = compile_module(graph, options);
  const auto has_mask = [](const auto& node) {
    return (is_self_attention(*node) && node->operands.size() == 4) || weighs_all_pairs(*node);
  };
  if (std::ranges::any_of(graph.nodes, has_mask)) program.padding_obstacle = cause;
  return program;
}

/// For a graph that has had the early passes.
Program finish(Graph& graph, Pipeline& pipeline, const PaddingReport& padding, CompileOptions options, Sites* sites) {
  Program program;
  if (padding.batches.empty()) {
    std::vector<WeightNote> weight_notes = pipeline.run_late_passes();
    program = generate_program(graph, options, {.sites = sites});
    program.weight_notes = std::move(weight_notes);
  } else {
    // The cache takes the whole module.
    options.host_version.reset();
    options.passes.is_packed = true;
    program = compile_module(graph, options, padding.batches);
  }
  program.padding_obstacle = padding.obstacle;
  return program;
}

}  // namespace

std::vector<WeightNote> optimize(Graph& graph, const CompileOptions& options, Sites* sites) {
  register_cpu_key();
  return run_passes(graph, target_of(options), options.passes, sites);
}

void for_each_part(const Graph& graph, CompileOptions options,
                   FunctionRef<void(const Graph&, const CompileOptions&)> visit) {
  register_cpu_key();
  Graph whole = specialize(graph, {});
  if (!has_control_flow(graph)) {
    const Target target = target_of(options);
    if (Pipeline(whole, target, options.passes).run_early_passes().batches.empty()) return visit(graph, options);
    options.passes.is_packed = true;
  }
  const SplitModule split = split_module(whole);
  for (const ModuleStep& step : split.module.steps)
    if (const auto* call = std::get_if<CallStep>(&step)) visit(split.graphs[call->part], options_for(*call, options));
}

Program generate_program(const Graph& graph, const CompileOptions& options, Planning planning) {
  planning.fuses_rows = is_enabled("fuse_rows", options.passes);
  planning.fuses_after_collectives = is_enabled("collective_fusion", options.passes);
  planning.allows_tf32 = options.allows_tf32;
  std::optional<gpu::DeviceTarget> gpu = options.gpu;
  if (gpu && options.passes.is_deterministic) gpu->target.gpu->orders_scatters = true;
  Program program =
      gpu ? gpu_program(graph, *gpu, planning) : cpu_program(graph, instruction_set_for(options), planning);
  if (planning.stops_before_code) return program;
  if (planning.excerpt == nullptr) program.packings = graph.packings;
  const int64_t arena_bytes = plan_memory(program);
  log_line(fmt::format("an arena of {} bytes", arena_bytes));
  counter("arena_bytes") += static_cast<double>(arena_bytes);
  return program;
}

std::string describe_hardware(const CompileOptions& options) {
  if (const std::optional<gpu::DeviceTarget>& gpu = options.gpu)
    return fmt::format("{}{}{}, {} processors", gpu->target.name, gpu->device_name.empty() ? "" : " ", gpu->device_name,
                       gpu->target.gpu->processors);
  const DelayFork delay;
  static const std::string processor = processor_name();
  return fmt::format("{}, {} lanes", processor, instruction_set_for(options).target.lanes());
}

std::vector<std::string> instruction_sets() { return host_instruction_sets(); }

std::string describe_target(const CompileOptions& options) {
  if (!options.gpu) {
    const Target target = instruction_set_for(options).target;
    return fmt::format("{} {} {}", target.name, target.level2_bytes, options.schedules.digest);
  }
  const auto& [processors, threads, shared_bytes, f64, atomics, orders_scatters, warps, tensor_cores, fp8_cores,
               clusters] = *options.gpu->target.gpu;
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {}", options.gpu->target.name, options.gpu->architecture,
                     processors, threads, shared_bytes, f64, atomics, orders_scatters, warps, tensor_cores, fp8_cores,
                     clusters, read_environment().matmul, options.schedules.digest);
}

Program compile(Graph graph, const CompileOptions& options) {
  validate(options.passes);
  if (has_control_flow(graph)) return compile_padded_module(graph, options);
  register_cpu_key();
  Sites tuned{options.schedules.look_up};
  Sites* const sites = tuned.look_up ? &tuned : nullptr;
  const Target target = target_of(options);
  Pipeline pipeline(graph, target, options.passes, sites);
  // Nothing identifies the code of a user's pass, so what it does to this graph stands for it.
  const bool is_keyed_late = options.passes.runs_user_passes && !user_passes().empty();
  PaddingReport padding;
  if (is_keyed_late) padding = pipeline.run_early_passes();

  const bool caches = options.host_version && has_cache();
  const CacheKey key = caches ? key_for(graph, options) : CacheKey();
  std::optional<std::string> cached;
  // A dump is of the work, so the work has to be done.
  if (caches && read_environment().dump_dir.empty()) cached = load_from_cache(key);
  if (caches) counter(cached ? "cache_hits" : "cache_misses") += 1;
  if (!cached && !is_keyed_late) padding = pipeline.run_early_passes();
  Program program = cached ? decode_program(*cached) : finish(graph, pipeline, padding, options, sites);
  if (caches && !cached) store_in_cache(key, encode(program));

  require<Unsupported>(graph.linked_kernels.empty() || program.device != DeviceKind::cuda,
                       "a CUDA program cannot call a native kernel, which works on the host's memory");
  program.linked_kernels = graph.linked_kernels;
  return program;
}

}  // namespace fusee
