#include "kernel/fusion/placement.h"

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

int broadcast_operand(const Node& matmul) { return matmul.memory_order().back() == matmul.rank() - 2 ? 1 : 0; }

}  // namespace fusee::kernel
