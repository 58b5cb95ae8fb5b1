#include "passes/rows/row_selector.h"

#include <algorithm>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"

namespace fusee {

Node* RowSelector::select(Node* node, const Axes& axes) {
  if (!axes.token && (!axes.sequence || selection_.sequence_of == nullptr)) return node;
  for (const auto& [known_axes, selected] : known_[node])
    if (known_axes == axes) return selected;
  Node* selected = build(*node, axes);
  set(node, axes, selected);
  return selected;
}

Node* RowSelector::build(Node& node, const Axes& axes) {
  if (node.op == Prim::full)
    return graph_.add(Prim::full, {}, {node.type.dtype, selected_sizes(node, axes), node.value()});
  if (!axes.token) {
    // Such an operand of a replayed node is the same for all sequences.
    const SplitShape split = split_shape(node.sizes(), axes);
    const Tensor first = slice(reshape(traced_tensor(&node), split.sizes), split.sequence, 0, 1);
    return reshape(first, selected_sizes(node, axes)).node;
  }
  if (!node.is(Family::view)) return is_replayed_(node, axes) ? replay(node, axes) : take(&node, axes);
  const std::optional<Axes> below = operand_axes(node, 0, axes);
  if (!below) return take(&node, axes);
  const bool loses_one_axis = axes.sequence && below->sequence.has_value() != below->token.has_value();
  const bool is_untouched = !below->token && selection_.sequence_of == nullptr;
  return loses_one_axis && !is_untouched ? take_and_expand(node, axes) : replay(node, axes);
}

Node* RowSelector::replay(const Node& node, const Axes& axes) {
  std::vector<Node*> operands = node.operands;
  for (size_t i = 0; i < operands.size(); ++i) operands[i] = select(operands[i], operand_axes(node, i, axes).value());
  const bool names_sizes = node.op == Prim::reshape || node.op == Prim::expand;
  Node* selected =
      graph_.add(node.op, operands, names_sizes ? Attributes{selected_sizes(node, axes)} : node.attributes);
  selected->origin = node.origin;
  return selected;
}

Node* RowSelector::take(Node* node, const Axes& axes) {
  SplitShape split = split_shape(node->sizes(), axes);
  const Tensor whole = reshape(traced_tensor(node), split.sizes);
  if (selection_.position_of == nullptr)
    return reshape(slice(whole, split.token, selection_.start, selection_.tokens, selection_.step),
                   selected_sizes(*node, axes))
        .node;
  split.sizes[split.sequence] = selection_.sequences;
  split.sizes[split.token] = selection_.tokens;
  Tensors indices = indices_along(split.token, spread(traced_tensor(selection_.position_of), split));
  if (selection_.sequence_of != nullptr && axes.sequence)
    indices[split.sequence] = spread(traced_tensor(selection_.sequence_of), split);
  return reshape(gather(whole, indices), selected_sizes(*node, axes)).node;
}

/// A rotary table, say, is gathered once and not for each head.
Node* RowSelector::take_and_expand(const Node& expand, const Axes& axes) {
  Shape sizes = expand.operands[0]->sizes();
  for (const int dim : {axes.sequence->dim, axes.token->dim}) sizes[dim] = expand.sizes()[dim];
  Node* taken = take(graph_.add(Prim::expand, {expand.operands[0]}, {sizes}), axes);
  return graph_.add(Prim::expand, {taken}, {selected_sizes(expand, axes)});
}

Tensor spread(const Tensor& by_row, const SplitShape& split) {
  Shape sizes(split.sizes.size(), 1);
  sizes[split.sequence] = by_row.size(0);
  sizes[split.token] = by_row.size(1);
  return broadcast_to(reshape(split.sequence < split.token ? by_row : transpose(by_row, 0, 1), sizes), split.sizes);
}

Tensor is_past(const Node& attention) {
  const int last = attention.rank() - 1;
  const Shape pairs{attention.sizes()[last - 1], attention.operands[1]->sizes()[last - 1]};
  return broadcast_to(less_equal(positions(pairs, 1), positions(pairs, 0)),
                      with_size(attention.sizes(), last, pairs[1]));
}

Node* with_causal_rule_in_mask(Graph& graph, const Node& attention) {
  std::vector<Node*> operands = attention.operands;
  Tensor mask = is_past(attention);
  if (operands.size() == 4) {
    const Tensor own = traced_tensor(operands[3]);
    mask = own.dtype() == DType::boolean ? mask & own : where(mask, own, -infinity);
  }
  operands.resize(3);
  operands.push_back(mask.node);
  return graph.add(Prim::attention, operands, {attention.scale(), false, attention.zeroes_masked_rows(), -infinity});
}

bool computes_after_updates(const Graph& graph) {
  const auto first = std::ranges::find(graph.nodes, Prim::update, &Node::op);
  return std::any_of(first, graph.nodes.end(), [](const auto& node) { return !node->is(Family::storage); });
}

}  // namespace fusee
