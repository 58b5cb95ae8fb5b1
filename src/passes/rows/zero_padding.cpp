#include "passes/rows/zero_padding.h"

#include <ranges>
#include <set>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"
#include "passes/rows/row_selector.h"
#include "passes/rows/token_axes.h"

namespace fusee {
namespace {

/// Which self-attentions say where each value's padding is. Sizes cannot tell: an encoder and a decoder, or two towers,
/// may have the same ones and other masks.
class Owners {
 public:
  /// Positions in `attentions`.
  using Set = std::set<size_t>;

  Owners(const Graph& graph, const TokenAxes& batch) : batch_(batch) {
    for (const auto& node : graph.nodes) follow_forwards(*node);
    for (const auto& node : std::views::reverse(graph.nodes)) follow_backwards(*node);
  }

  /// Those that a value comes from, or else those that it goes to, as the embeddings do.
  const Set& of(const Node* value) { return earlier_[value].empty() ? later_[value] : earlier_[value]; }

  /// One for each mask.
  std::vector<const Node*> attentions;

 private:
  bool keeps_rows(const Node& node, size_t operand) const {
    const Axes* axes = batch_.find(&node);
    const Axes* below = batch_.find(node.operands[operand]);
    return axes != nullptr && below != nullptr && operand_axes(node, operand, *axes) == *below;
  }

  void follow_forwards(const Node& node) {
    for (size_t i = 0; i < node.operands.size(); ++i)
      if (keeps_rows(node, i)) earlier_[&node].merge(Set(earlier_[node.operands[i]]));
    if (!batch_.attends_to_own_tokens(node)) return;
    const auto [number, is_new] = numbers_.try_emplace(node.operands[3], attentions.size());
    if (is_new) attentions.push_back(&node);
    earlier_[&node].insert(number->second);
    for (const Node* operand : std::span(node.operands).first(3)) later_[operand].insert(number->second);
  }

  void follow_backwards(const Node& node) {
    for (size_t i = 0; i < node.operands.size(); ++i)
      if (keeps_rows(node, i)) later_[node.operands[i]].merge(Set(later_[&node]));
  }

  const TokenAxes& batch_;
  std::unordered_map<const Node*, size_t> numbers_;
  std::unordered_map<const Node*, Set> earlier_;
  std::unordered_map<const Node*, Set> later_;
};

}  // namespace

int zero_padding(Graph& graph) {
  Masks masks(graph);
  const TraceScope trace(graph);
  const size_t first = graph.nodes.size();
  std::unordered_map<const Node*, Tensor> masks_of_results;
  const std::vector<TokenAxes> batches = find_token_axes(graph, masks);
  const std::string problem = batches.empty() ? why_no_batch(graph, masks) : "";
  require(problem.empty(), "fusee: skip_padding cannot find the padding, since {}. Compile without it.", problem);
  for (const TokenAxes& batch : batches) {
    Owners owners(graph, batch);
    Tensors keys;
    for (const Node* attention : owners.attentions)
      keys.push_back(masks.sight_of(*attention, batch.attentions.at(attention)).keys);
    for (const Node* output : graph.outputs) {
      const Node* value = output->operands[0];
      if (owners.of(value).empty() || (!is_float(value->type.dtype) && masks.is_early(value))) continue;
      Tensor is_real = keys[*owners.of(value).begin()];
      for (const size_t other : std::views::drop(owners.of(value), 1)) is_real = is_real | keys[other];
      masks_of_results[output] =
          reshape(spread(is_real, split_shape(value->sizes(), batch.axes.at(value))), value->sizes());
    }
  }
  move_to_front(graph, first);
  return rewrite(graph, [&](Node& node) -> Node* {
    if (!masks_of_results.contains(&node)) return nullptr;
    return graph.replay(node, where(masks_of_results.at(&node), traced_tensor(node.operands[0]), 0).node);
  });
}

}  // namespace fusee
