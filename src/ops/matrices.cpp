// Operators that build matrices from diagonals and blocks, and the products that are not one matmul as they stand.

#include <algorithm>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// The last dimension of `values` is the diagonal, and the others are those that the matrices leave.
Tensor with_diagonal(const Tensor& x, const Tensor& values, const Sym& offset, int rows, int columns) {
  if (values.numel() == 0) return x;
  rows = wrap_dim(rows, x.rank());
  columns = wrap_dim(columns, x.rank());
  const Tensor row = positions(x.sizes(), rows);
  const Tensor column = positions(x.sizes(), columns);
  Tensors indices;
  for (int dim = 0; dim < x.rank(); ++dim)
    if (dim != rows && dim != columns) indices.push_back(positions(x.sizes(), dim));
  indices.push_back(minimum(minimum(row, column), values.size(-1) - 1));
  return where(equal(column - row, offset), gather(cast(values, x.dtype()), std::move(indices)), x);
}

Tensor embed_diagonal(const Tensor& values, const Sym& offset, int rows, int columns) {
  const int rank = values.rank() + 1;
  Shape sizes(values.sizes().begin(), values.sizes().end() - 1);
  Dims places{wrap_dim(rows, rank), wrap_dim(columns, rank)};
  std::ranges::sort(places);
  for (int dim : places) sizes.insert(sizes.begin() + dim, values.size(-1) + max(offset, -offset));
  return with_diagonal(full({values.dtype(), sizes}, 0), values, offset, rows, columns);
}

Tensor block_diagonal(Tensors blocks) {
  require<Unsupported>(!blocks.empty(), "there are no blocks");
  DType dtype = DType::boolean;
  Sym width = 0;
  for (Tensor& block : blocks) {
    if (block.rank() < 2) block = reshape(block, {1, block.numel()});
    dtype = promote(dtype, block.dtype());
    width = width + block.size(1);
  }
  Sym start = 0;
  for (Tensor& block : blocks) {
    const Sym end = start + block.size(1);
    block = pad(cast(block, dtype), 1, start, width - end, 0);
    start = end;
  }
  return concat(std::move(blocks), 0);
}

Tensor trace(const Tensor& x) {
  const Tensor place = iota(min(x.size(0), x.size(1)));
  const DType dtype = is_float(part_type(x.dtype())) ? x.dtype() : DType::i64;
  return cast(reshape(reduce(cast(gather(x, {place, place}), compute_type(dtype)), {0}, "sum"), {}), dtype);
}

Tensor rotate(const Tensor& x, int turns, const Dims& dims) {
  turns = (turns % 4 + 4) % 4;
  if (turns == 0) return x;
  const Dims mirrored = turns == 2 ? dims : Dims{dims.at(turns == 1 ? 1 : 0)};
  const Tensor flipped = operators().at("aten::flip").call(x, mirrored);
  return turns == 2 ? flipped : transpose(flipped, dims.at(0), dims.at(1));
}

/// The batch joins the dimension that is summed.
Tensor add_summed_products(const Tensor& addend, const Tensor& a, const Tensor& b, double beta, double alpha) {
  const Sym depth = a.size(0) * a.size(2);
  const Stack operands{addend, reshape(transpose(a, 0, 1), {a.size(1), depth}), reshape(b, {depth, b.size(2)})};
  return unbox<Tensor>(operators().at("aten::addmm").call_boxed(operands, {{"beta", beta}, {"alpha", alpha}}));
}

/// With a `beta` of 0 the addend is not read, so that its NaNs do not spread.
Tensor add_outer_product(const Tensor& addend, const Tensor& a, const Tensor& b, const Operand& beta,
                         const Operand& alpha) {
  if (beta.tensor() != nullptr) fail<NeedsNumber>("beta must be known while tracing");
  const DType dtype = result_type({addend, a, b});
  const Tensors operands = promoted({addend, unsqueeze(a, 1), b}, dtype);
  const Tensor outer = scaled(operands[1], alpha) * operands[2];
  return cast(beta.constant() == 0 ? outer : scaled(operands[0], beta) + outer, dtype);
}

Tensor cross(const Tensor& a, const Tensor& b, int dim) {
  const Tensors operands = promoted({a, b}, a.dtype());
  dim = wrap_dim(dim, operands[0].rank());
  const auto turned = [&](int operand, int by) {
    return take(operands[operand], dim, elementwise(Prim::rem, iota(3) + by, 3));
  };
  return cast(turned(0, 1) * turned(1, 2) - turned(0, 2) * turned(1, 1), a.dtype());
}

/// The product of three tensors, each with dimensions of size 1 added, summed over `summed`.
Tensor trilinear(const Tensor& a, const Tensor& b, const Tensor& c, const Dims& added_to_a, const Dims& added_to_b,
                 const Dims& added_to_c, Dims summed) {
  const int rank = a.rank() + static_cast<int>(added_to_a.size());
  const auto ascending = [rank](Dims dims) {
    for (int& dim : dims) dim = wrap_dim(dim, rank);
    std::ranges::sort(dims);
    return dims;
  };
  const auto lifted = [&](Tensor x, const Dims& added) {
    for (int dim : ascending(added)) x = unsqueeze(x, dim);
    return widen(x);
  };
  summed = ascending(summed);
  const Tensor products = lifted(a, added_to_a) * lifted(b, added_to_b) * lifted(c, added_to_c);
  return cast(squeeze(reduce(products, summed, "sum"), summed), a.dtype());
}

}  // namespace

void define_matrices(Registry& ops) {
  ops.composite("aten::diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor", embed_diagonal);
  ops.composite("aten::diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1) -> Tensor",
                with_diagonal);
  ops.composite("aten::block_diag(Tensor[] tensors) -> Tensor", block_diagonal);
  ops.composite("aten::trace(Tensor self) -> Tensor", trace);
  ops.composite("aten::rot90(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor", rotate);

  ops.composite("aten::addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
                add_summed_products);
  ops.composite("aten::addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
                add_outer_product);
  ops.composite("aten::vdot(Tensor self, Tensor other) -> Tensor",
                [](const Tensor& a, const Tensor& b) { return operators().at("aten::dot").call(a, b); });
  ops.composite("aten::linalg_cross(Tensor self, Tensor other, *, int dim=-1) -> Tensor", cross);
  ops.composite(
      "aten::_trilinear(Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, int[] expand3, int[] sumdim, "
      "int unroll_dim=1) -> Tensor",
      trilinear);
}

}  // namespace fusee
