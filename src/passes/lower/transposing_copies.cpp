#include "passes/lower/transposing_copies.h"

#include <algorithm>
#include <ranges>

#include "graph/windows.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// A value is not copied for the sake of a smaller part than one in so many.
constexpr int64_t most_unread = 8;

}  // namespace

TransposingCopies::TransposingCopies(Graph& graph, FunctionRef<void(Node&)> on_added)
    : graph_(graph),
      on_added_(on_added),
      shares_copies_(std::ranges::count(graph.nodes, Prim::update, &Node::op) == 0) {}

Node* TransposingCopies::in_order(Node* value, const Dims& order) {
  Node*& copy = copies_[{value, order}];
  if (copy == nullptr || !shares_copies_) {
    copy = graph_.add(Prim::copy, {value}, {strides_in_order(value->sizes(), order)});
    on_added_(*copy);
  }
  return copy;
}

Node* TransposingCopies::contiguous_along(Node* operand, int dim, bool copies_padding) {
  if (operand->sizes()[dim] == 1) return operand;
  // Two neighbours are followed back through the views, to see along which dimension of the source they lie.
  Index first(operand->rank());
  Index second = with_size(first, dim, 1);
  std::vector<const Node*> chain;
  Node* source = operand;
  for (; source->is(Family::view) || (is_padding(*source) && !copies_padding); source = source->operands.back()) {
    chain.push_back(source);
    if (source->is(Family::view))
      std::tie(first, second) = std::pair(source_index(*source, first), source_index(*source, second));
  }
  int along = source->rank() - 1;
  while (along >= 0 && first[along] == second[along]) --along;
  if (along < 0 || (source->innermost_dim() == along && !is_padding(*source)) ||
      product(source->sizes()).hint() > most_unread * product(operand->sizes()).hint())
    return operand;

  Dims order = source->memory_order();
  std::erase(order, along);
  order.push_back(along);
  Node* view = in_order(source, order);
  for (const Node* link : std::views::reverse(chain)) {
    std::vector<Node*> operands = link->operands;
    operands.back() = view;
    view = graph_.add(link->op, std::move(operands), link->attributes);
    on_added_(*view);
  }
  return view;
}

}  // namespace fusee
