// Operators that are norms of vectors, or of their differences.

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeOrder = std::optional<double>;

/// No dimensions mean all.
Tensor norm(const Tensor& x, MaybeOrder order, const Dims& dims, bool keep) {
  require<Unsupported>(is_float(part_type(x.dtype())), "a norm needs a floating-point operand");
  return operators().at("aten::linalg_vector_norm").call(x, order.value_or(2), dims, keep);
}

Tensor distance(const Tensor& a, const Tensor& b, double order, const Dims& dims) {
  const DType dtype = result_type({a, b});
  const Tensors operands = promoted({a, b}, dtype);
  const Tensor difference = operands[0] - operands[1];
  // Between vectors without elements, every distance is 0.
  return cast(norm(difference, difference.numel() == 0 ? 2 : order, dims, false), dtype);
}

Tensor between_rows(const Tensor& a, const Tensor& b, double order) {
  return distance(unsqueeze(a, -2), unsqueeze(b, -3), order, {-1});
}

/// By a matrix product, which is quicker and less exact. Eager chooses it for many rows.
Tensor euclidean_between_rows(const Tensor& first, const Tensor& second) {
  const Tensor a = widen(first);
  const Tensor b = transpose(widen(second), -2, -1);
  const auto flat = [](const Tensor& x) {
    return reshape(x, {product(std::span(x.sizes()).first(x.rank() - 2)), x.size(-2), x.size(-1)});
  };
  const Tensor squares = reduce(a * a, {a.rank() - 1}, "sum") + reduce(b * b, {b.rank() - 2}, "sum");
  require<Unsupported>(a.rank() == b.rank() && flat(a).size(0) == flat(b).size(0), "the batches differ");
  const Tensor products = reshape(operators().at("aten::bmm").call(flat(a), flat(b)), squares.sizes());
  return cast(sqrt(maximum(squares - 2 * products, 0)), first.dtype());
}

/// From each row to each later one.
Tensor among_rows(const Tensor& x, double order) {
  const Sym last = x.size(0) - 1;
  const Sym count = x.size(0) * last / 2;
  if (count == 0 || x.numel() == 0) return full({x.dtype(), {count}}, 0);
  // Counted from the end, the pairs of the t-th row start at the t-th triangular number.
  const Tensor from_end = (count - 1) - iota(count);
  const Tensor row = cast((sqrt(cast(8 * from_end + 1, DType::f64)) - 1) / 2, DType::i64);
  const Tensor partner = from_end - row * (row + 1) / 2;
  return distance(take(x, 0, (last - 1) - row), take(x, 0, last - partner), order, {1});
}

Tensor renorm(const Tensor& x, double order, int dim, double largest) {
  require<Unsupported>(x.rank() >= 2 && order > 0 && largest >= 0, "renorm needs a matrix, and a positive order");
  if (x.numel() == 0) return x;
  Dims others = all_dims(x.rank());
  others.erase(others.begin() + wrap_dim(dim, x.rank()));
  const Tensor length = norm(widen(x), order, others, true);
  const Tensor factor = cast(where(less(largest, length), largest / (length + 1e-7), 1), x.dtype());
  return cast(widen(x) * widen(factor), x.dtype());
}

}  // namespace

void define_distances(Registry& ops) {
  ops.composite("aten::norm.Scalar(Tensor self, Scalar p=2) -> Tensor",
                [](const Tensor& x, double order) { return norm(x, order, {}, false); });
  ops.composite("aten::norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False) -> Tensor", norm);
  ops.composite("aten::norm.ScalarOpt_dtype(Tensor self, Scalar? p, *, ScalarType dtype) -> Tensor",
                [](const Tensor& x, MaybeOrder order, DType dtype) { return norm(cast(x, dtype), order, {}, false); });
  ops.composite(
      "aten::norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *, ScalarType dtype) -> Tensor",
      [](const Tensor& x, MaybeOrder order, const Dims& dims, bool keep, DType dtype) {
        return norm(cast(x, dtype), order, dims, keep);
      });
  ops.composite("aten::renorm(Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor", renorm);
  ops.composite("aten::dist(Tensor self, Tensor other, Scalar p=2) -> Tensor",
                [](const Tensor& a, const Tensor& b, double order) { return distance(a, b, order, {}); });
  ops.composite("aten::_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor", between_rows);
  ops.composite("aten::_euclidean_dist(Tensor x1, Tensor x2) -> Tensor", euclidean_between_rows);
  ops.composite("aten::_pdist_forward(Tensor self, float p=2.) -> Tensor", among_rows);
}

}  // namespace fusee
