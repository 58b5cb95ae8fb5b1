#pragma once

#include "dispatch/value.h"

// The primitives that move elements, as plain functions. Each returns its operand if it would change nothing.

namespace fusee {

/// A dimension counted from the front. A tensor of rank 0 accepts 0 and -1.
int wrap_dim(int dim, int rank);
Shape with_size(Shape sizes, int dim, const Sym& size);

Tensor reshape(const Tensor& x, const Shape& sizes);
Tensor permute(const Tensor& x, const Dims& dims);
Tensor transpose(const Tensor& x, int a, int b);
Tensor unsqueeze(const Tensor& x, int dim);
/// Drops dimensions of size 1.
Tensor squeeze(const Tensor& x, const Dims& dims);
Tensor at_least_1d(const Tensor& x);
Tensor slice(const Tensor& x, int dim, const Sym& start, const Sym& size, const Sym& step = 1);
Tensor slice_scatter(const Tensor& x, const Tensor& part, int dim, const Sym& start, const Sym& step = 1);
Tensor window(const Tensor& x, int dim, const Sym& count, const Sym& step, const Sym& size, const Sym& dilation = 1);
Tensor concat(Tensors parts, int dim);
/// Negative amounts cut.
Tensor pad(const Tensor& x, int dim, const Sym& before, const Sym& after, const Operand& value);

Shape broadcast_shapes(const Shape& a, const Shape& b);
Tensor broadcast_to(const Tensor& x, const Shape& sizes);
/// Gives `x` this rank, with its own dimensions from `dim` on and the others of size 1.
Tensor placed_at(const Tensor& x, int dim, int rank);

Tensor iota(const Sym& size);
/// Each element's own position along `dim`.
Tensor positions(const Shape& sizes, int dim);
Tensor gather(const Tensor& x, Tensors indices);
/// Replaces `dim` by the dimensions of `index`, whose values must be in range.
Tensor take(const Tensor& x, int dim, const Tensor& index);
/// `x` with `values` put at `indices`, as `Node::combine` names the ways.
Tensor scatter(const Tensor& x, const Tensor& values, Tensors indices, const std::string& combine);
/// An index for each dimension: `index` for `dim`, and each element's own position for the others.
Tensors indices_along(int dim, const Tensor& index);

/// Python's `start:end:step` of a dimension, with the ends clamped.
struct Range {
  Sym start;
  Sym size;
};
Range range_of(const Sym& length, const std::optional<Sym>& start, const std::optional<Sym>& end, const Sym& step);
/// Python's `index` of a dimension, counted from the front.
Sym position_of(const Sym& length, const Sym& index);

}  // namespace fusee
