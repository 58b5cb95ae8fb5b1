#include "graph/index_values.h"

#include <algorithm>

namespace fusee {
namespace {

/// Tensor arithmetic wraps, and proofs assume that it does not.
bool far_from_overflow(const Sym& value) {
  const auto modest = [](int64_t number) { return number > -(int64_t{1} << 24) && number < int64_t{1} << 24; };
  return modest(value.constant()) && std::ranges::all_of(value.terms(), [&](const Term& term) {
           return modest(term.coefficient) && term.factors.size() <= 2;
         });
}

std::optional<Sym> evaluate(const Node& node, const Index& index, int& budget) {
  if (--budget < 0) return std::nullopt;
  if (node.is(Family::view)) return evaluate(*node.operands[0], source_index(node, index), budget);
  Sym value;
  if (node.op == Prim::iota) {
    value = index[0];
  } else if (node.op == Prim::full) {
    value = std::get<Sym>(node.value());
  } else if (node.op == Prim::add || node.op == Prim::sub || node.op == Prim::mul) {
    const std::optional<Sym> a = evaluate(*node.operands[0], index, budget);
    const std::optional<Sym> b = a ? evaluate(*node.operands[1], index, budget) : std::nullopt;
    if (!b) return std::nullopt;
    value = node.op == Prim::add ? *a + *b : (node.op == Prim::sub ? *a - *b : *a * *b);
  } else {
    return std::nullopt;
  }
  return far_from_overflow(value) ? std::optional(value) : std::nullopt;
}

}  // namespace

Index every_position(const Shape& sizes) {
  Index index(sizes.size());
  for (int dim = 0; dim < std::ssize(sizes); ++dim)
    if (sizes[dim] != 1) index[dim] = Sym::index(dim, sizes[dim]);
  return index;
}

std::optional<Sym> index_value(const Node& node, const Index& index) {
  // A cap on the nodes visited keeps callers linear in the graph.
  int budget = 32;
  return evaluate(node, index, budget);
}

bool is_constant_along(const Node* index, int dim) {
  Index anywhere = every_position(index->sizes());
  Index at_start = anywhere;
  at_start[dim] = 0;
  for (; index->is(Family::view) || index->op == Prim::check_index; index = index->operands[0])
    if (index->is(Family::view))
      for (Index* position : {&anywhere, &at_start}) *position = source_index(*index, *position);
  if (index->op != Prim::input) return anywhere == at_start;
  return offset_of(anywhere, index->strides()) == offset_of(at_start, index->strides());
}

}  // namespace fusee
