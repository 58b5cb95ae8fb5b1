#include "passes/rows/token_axes.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "graph/spans.h"

namespace fusee {
namespace {

/// An attention of rank 3 may have its heads in the same dimension as its sequences. An input then tells them apart.
Sym sequence_count(const Graph& graph, const Node& attention, const Sym& tokens) {
  const Sym& first = attention.sizes()[0];
  if (attention.rank() > 3) return first;
  for (const Node* input : graph.inputs())
    if (input->rank() == 2 && input->sizes()[1] == tokens && !is_float(input->type.dtype) &&
        exact_quotient(first, input->sizes()[0]) && (input->sizes()[0] != 1 || first.is_constant()))
      return input->sizes()[0];
  return first;
}

bool has_both(const Axes& axes, const TokenAxes& batch) {
  return axes.token && (axes.sequence || batch.sequences == 1);
}

/// The value that an attention's operand is projected from, or null.
const Node* projected_from(const Node* node, Axes axes) {
  while (node->op != Prim::matmul) {
    const auto leads_on = [&](size_t operand) {
      return !viewed(node->operands[operand])->is(Family::source) && node->operands[operand]->op != Prim::expand;
    };
    size_t operand = 0;
    while (operand + 1 < node->operands.size() && !leads_on(operand)) ++operand;
    const std::optional<Axes> below = node->operands.empty() ? std::nullopt : operand_axes(*node, operand, axes);
    if (!below || !below->token) return nullptr;
    node = node->operands[operand];
    axes = *below;
  }
  return viewed(node->operands[0]);
}

void follow_backwards(const Graph& graph, TokenAxes& batch) {
  for (const auto& node : std::views::reverse(graph.nodes)) {
    if (batch.attentions.contains(node.get())) {
      const int dim = node->rank() - 2;
      for (const Node* operand : std::span(node->operands).first(3))
        if (operand->sizes()[dim] == batch.tokens) batch.axes.try_emplace(operand, batch.of_attention(*node, dim));
    } else if (const Axes* axes = batch.find(node.get()); axes != nullptr && node->op != Prim::attention) {
      for (size_t i = 0; i < node->operands.size(); ++i)
        if (const std::optional<Axes> below = operand_axes(*node, i, *axes); below && has_both(*below, batch))
          batch.axes.try_emplace(node->operands[i], *below);
    }
  }
}

void follow_forwards(const Graph& graph, TokenAxes& batch) {
  for (const auto& node : graph.nodes) {
    for (size_t i = 0; i < node->operands.size(); ++i) {
      const Axes* below = batch.find(node->operands[i]);
      if (below == nullptr) continue;
      if (const std::optional<Axes> axes = result_axes(*node, i, *below)) {
        batch.axes.try_emplace(node.get(), *axes);
        if (batch.attentions.contains(node.get()) || batch.contextual.contains(node->operands[i]))
          batch.contextual.insert(node.get());
      }
    }
  }
}

}  // namespace

bool TokenAxes::attends_to_own_tokens(const Node& node) const {
  if (!attentions.contains(&node) || !axes.contains(&node)) return false;
  const Axes both = of_attention(node, node.rank() - 2);
  return axes.at(&node) == both && projected_from(node.operands[0], both) == projected_from(node.operands[1], both);
}

std::vector<TokenAxes> find_token_axes(const Graph& graph, const Masks& masks) {
  std::vector<TokenAxes> batches;
  for (const auto& node : graph.nodes) {
    if (!masks.hides_keys(*node) || node->rank() < 3) continue;
    const Node* keys = node->operands[1];
    const int dim = node->rank() - 2;
    const Sym& tokens = keys->sizes()[dim];
    const Sym sequences = sequence_count(graph, *node, tokens);
    if (tokens == 1 || !proves_at_most(1, tokens) || !proves_at_most(1, sequences)) continue;
    // Sizes that only a guard makes equal are different expressions.
    const Shape& pairs = node->operands[3]->sizes();
    const auto has_same_batch = [&](const Node* operand) { return operand->sizes()[0] == node->sizes()[0]; };
    if (pairs.back() != tokens || pairs[dim] != node->sizes()[dim] || node->operands[2]->sizes()[dim] != tokens ||
        !std::ranges::all_of(node->operands, has_same_batch))
      continue;
    std::optional<Axis> sequence;
    if (sequences != 1) sequence = Axis{0, node->sizes()[0] / sequences, sequences};
    // Keys out of a cache are not projected here, and packing them would only copy them.
    if (projected_from(keys, {sequence, Axis{dim, 1, tokens}}) == nullptr) continue;
    const auto is_same = [&](const TokenAxes& it) { return it.sequences == sequences && it.tokens == tokens; };
    const auto found = std::ranges::find_if(batches, is_same);
    (found != batches.end() ? *found : batches.emplace_back(sequences, tokens)).attentions[node.get()] = sequence;
  }
  for (TokenAxes& batch : batches) {
    follow_backwards(graph, batch);
    follow_forwards(graph, batch);
  }
  return batches;
}

std::string why_no_batch(const Graph& graph, const Masks& masks) {
  for (const auto& node : graph.nodes) {
    const bool is_spelled_out = weighs_all_pairs(*node) && masks.is_masked(node->operands[0]);
    if (!is_spelled_out && !(is_self_attention(*node) && masks.hides_keys(*node))) continue;
    if (node->sizes()[node->rank() - 2] == 1) continue;
    return fmt::format("the attention in {} {}", node->origin ? *node->origin : "this graph",
                       is_spelled_out ? "cannot be fused, as when it caps its scores or rounds them to half precision"
                                      : "has keys that no linear layer makes from the batch's tokens");
  }
  return "";
}

}  // namespace fusee
