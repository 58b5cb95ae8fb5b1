#include "kernel/fusion/placement.h"

#include <algorithm>

#include "graph/index_values.h"
#include "graph/spans.h"

namespace fusee::kernel {
namespace {

/// An odd number of cache lines of f32, so that a walk across rows visits every cache set.
Sym padded_row(const Sym& length) { return ((length + 15) / 32 * 2 + 1) * 16; }

}  // namespace

Shape strides_of(const Node& node) {
  if (node.op == Prim::input || node.op == Prim::result) return node.strides();
  if (node.op == Prim::copy) return node.strides();
  if (node.op == Prim::update) return strides_of(*node.operands[0]);
  if (node.op == Prim::constant || node.op == Prim::collective || node.op == Prim::wait)
    return contiguous_strides(node.sizes());
  const Dims order = node.memory_order();
  Shape strides(order.size());
  Sym stride = 1;
  for (int inner = 1; inner <= node.rank(); ++inner) {
    const int dim = order[node.rank() - inner];
    strides[dim] = stride;
    stride = stride * node.sizes()[dim];
    if (inner == node.layout.padded_dims) stride = padded_row(stride);
  }
  return strides;
}

Sym span_of(const Shape& sizes, const Shape& strides) {
  Sym last = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) last = last + (sizes[dim] - 1) * strides[dim];
  return product(sizes) == 0 ? 0 : last + 1;
}

Location locate(const Node* node, Index index) {
  for (; node->is(Family::view); node = node->operands[0]) index = source_index(*node, index);
  return {node, offset_of(index, strides_of(*node))};
}

Index any_index(const Shape& sizes) {
  Index index;
  // Loop counters have ids from 0 up.
  for (const Sym& size : sizes) index.push_back(Sym::index(-1 - static_cast<int>(index.size()), size));
  return index;
}

std::optional<MatrixStrides> matrix_strides(const Node* node) {
  const Index index = any_index(node->sizes());
  const Sym offset = recombine(locate(node, index).offset);
  const std::optional<Sym> row = slope(offset, index[index.size() - 2]);
  const std::optional<Sym> column = slope(offset, index.back());
  if (!row || !column) return std::nullopt;
  return MatrixStrides{*row, *column};
}

bool has_gathered_rows(const Node* node) {
  const Node& gather = *viewed(node);
  if (gather.op != Prim::gather || gather.rank() == 0) return false;
  const Node& table = *gather.operands[0];
  if ((table.op != Prim::input && table.op != Prim::update) || strides_of(table).back() != 1) return false;
  Index index = every_position(node->sizes());
  const Sym column = index.back();
  for (; node != &gather; node = node->operands[0]) index = source_index(*node, index);
  const auto ignores_column = [&](const Sym& position) { return !mentions(position, column); };
  const auto is_same_along_row = [&](const Node* positions) { return is_constant_along(positions, gather.rank() - 1); };
  return index_value(*gather.operands.back(), index) == column &&
         std::all_of(index.begin(), index.end() - 1, ignores_column) &&
         std::all_of(gather.operands.begin() + 1, gather.operands.end() - 1, is_same_along_row);
}

bool attends_by_steps(const Node& attention, const Target& target) {
  // The query and the sums of values each stay in registers, or close to them.
  constexpr int64_t most_vectors = 64;
  const auto fits = [&](const Node* operand) {
    const Sym& features = operand->sizes().back();
    return features.is_constant() && features.constant() >= 2 &&
           features.constant() <= most_vectors * target.lanes(attention.type.dtype);
  };
  return attention.sizes()[attention.rank() - 2] == 1 && !attention.is_causal() && !has_spans(attention) &&
         fits(attention.operands[1]) && fits(attention.operands[2]);
}

int broadcast_operand(const Node& matmul) { return matmul.memory_order().back() == matmul.rank() - 2 ? 1 : 0; }

}  // namespace fusee::kernel
