#include "passes/rows/axes.h"

#include <algorithm>

#include "graph/along_dims.h"
#include "graph/index_values.h"
#include "graph/spans.h"
#include "passes/analysis/rows.h"

namespace fusee {
namespace {

/// Empty if the rows mix. An empty inner value means that the operand lacks the axis.
using Passage = std::optional<std::optional<Axis>>;
const Passage mixed = std::nullopt;
const Passage lacking = std::optional<Axis>();

Passage moved(const Axis& axis, int dim) { return Axis{dim, axis.inner, axis.size}; }

Passage reshaped(const Axis& axis, const Shape& from, const Shape& to) {
  const Sym stride = axis.inner * product(std::span(from).subspan(axis.dim + 1));
  const Shape strides = contiguous_strides(to);
  for (int dim = 0; dim < std::ssize(to); ++dim)
    if (const std::optional<Sym> inner = exact_quotient(stride, strides[dim]))
      if (exact_quotient(to[dim], *inner * axis.size)) return Axis{dim, *inner, axis.size};
  return mixed;
}

Passage to_operand(const Node& node, size_t operand, const Axis& axis) {
  const Shape& sizes = node.operands[operand]->sizes();
  // A size that only a guard makes equal is another expression, which the axis would not divide.
  const auto at = [&](int dim) { return sizes[dim] == node.sizes()[axis.dim] ? moved(axis, dim) : mixed; };
  const int last = node.rank() - 1;
  if (works_along_dims(node)) return contains(node.dims(), axis.dim) ? mixed : at(axis.dim);
  switch (node.op) {
    case Prim::reshape:
      return reshaped(axis, node.sizes(), sizes);
    case Prim::permute:
      return at(node.dims()[axis.dim]);
    case Prim::expand:
      return sizes[axis.dim] == 1 ? lacking : at(axis.dim);
    case Prim::slice:
    case Prim::concat:
    case Prim::slice_scatter:
      return axis.dim == node.dim() ? mixed : at(axis.dim);
    case Prim::gather:
      return operand == 0 ? lacking : at(axis.dim);
    case Prim::matmul:
      return axis.dim == last ? mixed : axis.dim == last - 1 && operand == 1 ? lacking : at(axis.dim);
    case Prim::attention:
      if (axis.dim == last || has_spans(node)) return mixed;
      return axis.dim == last - 1 && (operand == 1 || operand == 2) ? lacking : at(axis.dim);
    default:
      return is_harmless_elementwise(node) ? at(axis.dim) : mixed;
  }
}

std::optional<Axes> for_both(const Axes& axes, FunctionRef<Passage(const Axis&)> pass) {
  const Passage sequence = axes.sequence ? pass(*axes.sequence) : lacking;
  const Passage token = axes.token ? pass(*axes.token) : lacking;
  if (!sequence || !token) return std::nullopt;
  return Axes{*sequence, *token};
}

bool may_vary(const Node& node, const Index& index, const Sym& position, int& budget) {
  const auto has_position = [&](const Sym& entry) { return mentions(recombine(entry), position); };
  if (node.op == Prim::full || std::ranges::none_of(index, has_position)) return false;
  if (--budget < 0) return true;
  if (node.is(Family::view)) return may_vary(*node.operands[0], source_index(node, index), position, budget);
  if (!node.is(Family::elementwise) && node.op != Prim::gather) return true;
  return std::ranges::any_of(std::span(node.operands).subspan(node.op == Prim::gather ? 1 : 0),
                             [&](const Node* operand) { return may_vary(*operand, index, position, budget); });
}

}  // namespace

std::optional<Axis> axis_at(const Shape& sizes, int dim) {
  return sizes[dim] == 1 ? std::nullopt : std::optional(Axis{dim, 1, sizes[dim]});
}

std::optional<Sym> exact_quotient(const Sym& a, const Sym& b) {
  if (a == 0 || b == 0) return std::nullopt;
  const Sym quotient = a / b;
  return quotient * b == a ? std::optional(quotient) : std::nullopt;
}

std::optional<Axes> operand_axes(const Node& node, size_t operand, const Axes& of_result) {
  return for_both(of_result, [&](const Axis& axis) { return to_operand(node, operand, axis); });
}

std::optional<Axes> result_axes(const Node& node, size_t operand, const Axes& of_operand) {
  std::optional<Axes> guess = for_both(of_operand, [&](const Axis& axis) {
    if (node.op == Prim::reshape) return reshaped(axis, node.operands[0]->sizes(), node.sizes());
    const int dim = node.op == Prim::permute ? inverse_permutation(node.dims())[axis.dim] : axis.dim;
    return dim < node.rank() ? moved(axis, dim) : mixed;
  });
  return guess && operand_axes(node, operand, *guess) == of_operand ? guess : std::nullopt;
}

std::optional<Axes> gathered_axes(const Node& gather, const Axes& of_source) {
  const Index index = every_position(gather.sizes());
  return for_both(of_source, [&](const Axis& axis) {
    const std::optional<Sym> value = index_value(*gather.operands[axis.dim + 1], index);
    for (int dim = 0; value && dim < gather.rank(); ++dim)
      if (index[dim] == *value && gather.sizes()[dim] == gather.operands[0]->sizes()[axis.dim]) return moved(axis, dim);
    return mixed;
  });
}

SplitShape split_shape(const Shape& sizes, const Axes& axes) {
  SplitShape split;
  const auto add = [&](const Axis& part) {
    split.sizes.push_back(part.size);
    split.parts.push_back(part);
    return static_cast<int>(split.sizes.size()) - 1;
  };
  if (!axes.sequence) split.sequence = add({.size = 1});
  if (!axes.token) split.token = add({.size = 1});
  std::array order{std::pair(&axes.sequence, &split.sequence), std::pair(&axes.token, &split.token)};
  if (axes.sequence && axes.token && exact_quotient(axes.token->inner, axes.sequence->inner * axes.sequence->size))
    std::swap(order[0], order[1]);
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    Sym rest = sizes[dim];
    for (const auto& [axis, place] : order) {
      if (!*axis || (*axis)->dim != dim) continue;
      const Sym extent = (*axis)->inner * (*axis)->size;
      if (rest != extent) add({dim, extent, rest / extent});
      *place = add(**axis);
      rest = (*axis)->inner;
    }
    if (rest != 1) add({dim, 1, rest});
  }
  return split;
}

Shape resized(Shape sizes, const Axes& axes, const Sym& sequences, const Sym& tokens) {
  for (const auto* axis : {&axes.sequence, &axes.token})
    if (*axis) sizes[(*axis)->dim] = sizes[(*axis)->dim] / (*axis)->size;
  if (axes.sequence) sizes[axes.sequence->dim] = sizes[axes.sequence->dim] * sequences;
  if (axes.token) sizes[axes.token->dim] = sizes[axes.token->dim] * tokens;
  return sizes;
}

bool may_vary_along(const Node& node, const Shape& sizes, int dim) {
  if (sizes[dim] == 1) return false;
  const Index index = every_position(sizes);
  // A cap on the nodes visited keeps callers linear in the graph.
  int budget = 64;
  return may_vary(node, reshape_index(index, sizes, node.sizes()), index[dim], budget);
}

}  // namespace fusee
