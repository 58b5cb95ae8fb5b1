#include "passes/freeze/fold_weights.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_set>

#include "graph/rewrite.h"
#include "passes/freeze/frozen_inputs.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

/// Growing by so little costs nothing.
constexpr int64_t spare_bytes = 64 << 10;

int64_t bytes_of(const Node& node) { return product(node.sizes()).constant() * byte_size(node.type.dtype); }

/// Reading a cast from narrower weights is faster than reading its result.
bool is_free(const Node& node) {
  return node.is(Family::source) || node.is(Family::view) ||
         (node.op == Prim::cast && byte_size(node.type.dtype) > byte_size(node.operands[0]->type.dtype));
}

/// The last values that are worth computing once, in the graph's order.
std::vector<const Node*> choose_values(const Graph& graph, const FrozenInputs& frozen) {
  const std::vector<Node*> inputs = graph.inputs();
  // Padding may make panels larger than their weights.
  std::unordered_set<const Node*> panels;
  for (const auto& node : graph.nodes)
    if (node->op == Prim::packed_matmul) panels.insert(node->operands[1]);
  const auto pays = [&](const Node& node) {
    int64_t bytes = spare_bytes;
    for (const size_t source : frozen.sources_of(&node)) bytes += bytes_of(*inputs[source]);
    return bytes_of(node) <= bytes || panels.contains(&node);
  };
  std::vector<const Node*> values;
  std::unordered_set<const Node*> read_at_each_call(graph.outputs.begin(), graph.outputs.end());
  for (const auto& node : std::views::reverse(graph.nodes)) {
    if (!frozen.determines(node.get())) read_at_each_call.insert(node.get());
    if (!read_at_each_call.contains(node.get())) continue;
    if (frozen.determines(node.get()) && !is_free(*node) && pays(*node)) {
      values.push_back(node.get());
    } else {
      read_at_each_call.insert(node->operands.begin(), node->operands.end());
    }
  }
  std::ranges::reverse(values);
  return values;
}

}  // namespace

int fold_weights(Graph& graph, const Freezing& freezing) {
  FrozenInputs frozen(graph, freezing.inputs);
  // Values with a common source share a recipe. Like layers then have like recipes, which are compiled once.
  std::vector<std::vector<const Node*>> recipes;
  std::map<size_t, size_t> recipe_by_source;
  for (const Node* value : choose_values(graph, frozen)) {
    const std::vector<size_t> sources = frozen.sources_of(value);
    const auto known = std::ranges::find_if(sources, [&](size_t source) { return recipe_by_source.contains(source); });
    const size_t number = known == sources.end() ? recipes.size() : recipe_by_source.at(*known);
    if (number == recipes.size()) recipes.emplace_back();
    recipes[number].push_back(value);
    for (const size_t source : sources) recipe_by_source.try_emplace(source, number);
  }
  Replacements folded;
  for (const std::vector<const Node*>& values : recipes) {
    const Tensors made = frozen.add_packing(values, [](const Tensors& results) { return results; });
    for (size_t i = 0; i < values.size(); ++i) folded[values[i]] = made[i].node;
  }
  const int count = rewrite(graph, [&](Node& node) { return folded.contains(&node) ? folded.at(&node) : nullptr; });
  remove_dead_code(graph);
  frozen.empty_unread_sources();
  return count;
}

}  // namespace fusee
