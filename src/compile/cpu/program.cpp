#include "compile/cpu/program.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>

#include "backend/cpu/codegen.h"
#include "compile/steps.h"
#include "core/counters.h"
#include "core/log.h"
#include "graph/spans.h"
#include "kernel/cpu/generate.h"
#include "kernel/fusion/fusion.h"

namespace fusee {

namespace {

int64_t bytes_of(const Node* node) { return product(node->sizes()).hint() * byte_size(node->type.dtype); }

/// The inputs that stay in the level 2 caches of two cores: all of a small model's, and the weights of a recurrent
/// layer.
std::unordered_set<const Node*> cached_inputs(const Graph& graph, const Target& target) {
  constexpr size_t fewest_steps = 8;
  const int64_t capacity = target.level2_bytes * 3 / 2;
  const Users users = users_of(graph);
  const std::vector<Node*> inputs = graph.inputs();
  // Each step has a view of its own, or they all share one.
  const std::function<size_t(const Node*)> readers_of = [&](const Node* node) {
    size_t count = 0;
    for (const Node* user : users.at(node))
      count += user->op == Prim::permute || user->op == Prim::reshape ? readers_of(user) : 1;
    return count;
  };
  int64_t total = 0;
  for (const Node* input : inputs) total += bytes_of(input);
  std::unordered_set<const Node*> cached;
  for (const Node* input : inputs)
    if (total <= capacity || (bytes_of(input) <= capacity && readers_of(input) >= fewest_steps)) cached.insert(input);
  return cached;
}

/// A sequence is promised the same bits in any batch if its weights are frozen. Products of activations count too.
bool promises_same_bits(const Graph& graph) {
  const auto is_in_order = [](const auto& node) { return node->op == Prim::packed_matmul && node->sums_in_order(); };
  return encodes_sequences(graph) && std::ranges::any_of(graph.nodes, is_in_order);
}

}  // namespace

Program cpu_program(const Graph& graph, const cpu::InstructionSet& set, const Planning& planning) {
  Stopwatch watch;
  StepPlanner planner(graph, kernel::choose_stored(graph, set.target), planning);
  std::vector<kernel::Function> functions;
  kernel::Subroutines subroutines;
  std::unordered_map<std::string, KernelStep> steps_by_text;
  const std::unordered_set<const Node*> cached = cached_inputs(graph, set.target);
  const bool sums_in_order = promises_same_bits(graph);
  planner.plan([&](StepPlanner::Work work) {
    kernel::Group& group = work.group;
    const auto largest = std::ranges::max_element(group.sources, {}, bytes_of);
    group.has_cached_weights = largest != group.sources.end() && cached.contains(*largest);
    group.sums_in_order = sums_in_order;
    const auto [entry, is_new] = steps_by_text.try_emplace(work.text);
    if (is_new) {
      kernel::Kernel generated = kernel::generate(group, functions.size(), set.target, subroutines);
      entry->second = {.function = static_cast<int>(functions.size()),
                       .tasks = generated.tasks,
                       .scratch_bytes = generated.scratch_bytes};
      functions.push_back(std::move(generated.function));
    }
    KernelStep step = entry->second;
    step.buffers = work.buffers;
    if (std::ranges::any_of(group.graph.nodes, [](const auto& node) { return kernel::may_fault(*node); }))
      step.faults.push_back(fault_of(*work.node));
    planner.program.steps.emplace_back(std::move(step));
  });
  Program& program = planner.program;
  if (planning.stops_before_code) return std::move(program);
  log_line(fmt::format("{} steps, {} kernels: {:.1f} ms", program.steps.size(), functions.size(), watch.lap() * 1e3));
  counter("kernels_compiled") += static_cast<double>(functions.size());

  for (auto& [name, function] : subroutines) functions.push_back(std::move(function));
  program.code = cpu::generate_code(functions, set);
  log_line(
      fmt::format("{} bytes of {} code: {:.1f} ms", program.code.bytes.size(), set.target.name, watch.lap() * 1e3));
  return std::move(program);
}

}  // namespace fusee
