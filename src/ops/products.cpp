// Matrix products, convolution and attention.

#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// The result stays widened, so that what is added to it is rounded only once.
Tensor wide_product(const Tensor& a, const Tensor& b) {
  require<Unsupported>(a.dtype() == b.dtype(), "a product of {} and {}", name_of(a.dtype()), name_of(b.dtype()));
  const int last = a.rank() - 1;
  const Type type{compute_type(a.dtype()), with_size(a.sizes(), last, b.size(-1))};
  if (a.numel() == 0 || b.numel() == 0) return full(type, 0);
  if (!is_float(a.dtype())) return squeeze(reduce(unsqueeze(a, -1) * unsqueeze(b, -3), {last}, "sum"), {last});
  const Shape right = with_size(type.sizes, last - 1, a.size(-1));
  return call_primitive(Prim::matmul, {widen(a), broadcast_to(widen(b), right)});
}

Tensor wide_vector_product(const Tensor& matrix, const Tensor& vector) {
  return squeeze(wide_product(matrix, unsqueeze(vector, 1)), {1});
}

template <Tensor (*multiply)(const Tensor&, const Tensor&)>
Tensor rounded(const Tensor& a, const Tensor& b) {
  return cast(multiply(a, b), a.dtype());
}

/// With a `beta` of 0 the addend is not read, so that its NaNs do not spread.
template <Tensor (*multiply)(const Tensor&, const Tensor&)>
Tensor added_to(const Tensor& addend, const Tensor& a, const Tensor& b, double beta, double alpha) {
  const Tensor result = scaled(multiply(a, b), alpha);
  return cast(beta == 0 ? result : result + full(result.type, scaled(widen(addend), beta)), a.dtype());
}

/// A list of one number stands for one per spatial dimension.
Shape per_dimension(const Shape& values, int count) { return values.size() == 1 ? Shape(count, values[0]) : values; }

Tensor convolution(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, const Shape& stride,
                   const Shape& padding, const Shape& dilation, bool transposed, Ignored, const Sym& groups) {
  require<Unsupported>(!transposed, "transposed convolution has no kernel");
  require<Unsupported>(is_float(x.dtype()) && x.dtype() == weight.dtype(),
                       "convolution needs operands of one floating-point dtype");
  require<Unsupported>(weight.numel() != 0, "convolution needs channels");
  const int spatial = x.rank() - 2;
  const Shape margins = per_dimension(padding, spatial);
  Tensor padded = widen(x);
  for (int i = 0; i < spatial; ++i) padded = pad(padded, i + 2, margins.at(i), margins.at(i), 0);
  const Tensor result = call_primitive(Prim::convolution, {padded, widen(weight)},
                                       {per_dimension(stride, spatial), per_dimension(dilation, spatial), groups});
  return cast(bias ? result + placed_at(widen(*bias), 1, x.rank()) : result, x.dtype());
}

/// Each query's logarithm of the sum of its exponentiated scores, or 0 if all its keys are masked.
Tensor log_normalizers(const Tensors& operands, double scale, bool causal) {
  Tensor scores = wide_product(operands[0], transpose(operands[1], -2, -1)) * scale;
  const int keys = scores.rank() - 1;
  if (operands.size() == 4) scores = scores + operands[3];
  if (causal)
    scores = where(less_equal(iota(scores.size(keys)), unsqueeze(iota(scores.size(keys - 1)), 1)), scores, -infinity);
  const Tensor logarithms = log_sum_exp(scores, {keys});
  return where(equal(logarithms, -infinity), 0, logarithms);
}

Tensors attention(const Tensor& q, const Tensor& k, const Tensor& v, double dropout, bool causal,
                  const std::optional<Tensor>& mask, std::optional<double> given_scale) {
  require<Unsupported>(dropout == 0, "attention with dropout has no kernel");
  require<Unsupported>(q.rank() == 4 && (!mask || is_float(mask->dtype())),
                       "attention needs operands of rank 4 and an additive mask");
  const DType dtype = compute_type(q.dtype());
  const Shape rows{q.size(0), q.size(1), q.size(2)};
  if (q.numel() == 0 || k.numel() == 0) return {full(q.type, 0), full({dtype, rows}, 0)};
  const double scale = given_scale ? *given_scale : 1 / std::sqrt(static_cast<double>(specialize(q.size(3))));

  // Query heads that share a key head become a batch dimension of their own, along which keys and values repeat.
  const bool is_grouped = !is_equal(q.size(1), k.size(1));
  const Shape batch = is_grouped ? Shape{q.size(0), k.size(1), q.size(1) / k.size(1)} : Shape{q.size(0), q.size(1)};
  const auto batched = [&](const Sym& height, const Sym& width) {
    Shape sizes = batch;
    sizes.insert(sizes.end(), {height, width});
    return sizes;
  };
  const auto shared = [&](const Tensor& x) {
    return broadcast_to(is_grouped ? unsqueeze(widen(x), 2) : widen(x), batched(k.size(2), q.size(3)));
  };
  Tensors operands{reshape(widen(q), batched(q.size(2), q.size(3))), shared(k), shared(v)};
  if (mask)
    operands.push_back(
        reshape(full({dtype, with_size(q.sizes(), 3, k.size(2))}, *mask), batched(q.size(2), k.size(2))));

  const Tensor result = call_primitive(Prim::attention, operands, {scale, causal, true, -infinity});
  return {cast(reshape(result, q.sizes()), q.dtype()), reshape(log_normalizers(operands, scale, causal), rows)};
}

}  // namespace

void define_products(Registry& ops) {
  ops.composite("aten::mm(Tensor self, Tensor mat2) -> Tensor", rounded<wide_product>);
  ops.composite("aten::bmm(Tensor self, Tensor mat2) -> Tensor", rounded<wide_product>);
  ops.composite("aten::mv(Tensor self, Tensor vec) -> Tensor", rounded<wide_vector_product>);
  ops.composite("aten::dot(Tensor self, Tensor tensor) -> Tensor", [](const Tensor& a, const Tensor& b) {
    return cast(squeeze(reduce(widen(a) * widen(b), {0}, "sum"), {0}), a.dtype());
  });
  ops.composite("aten::addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
                added_to<wide_product>);
  ops.composite("aten::baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
                added_to<wide_product>);
  ops.composite("aten::addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
                added_to<wide_vector_product>);
  ops.composite(
      "aten::convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] "
      "dilation, "
      "bool transposed, SymInt[] output_padding, SymInt groups) -> Tensor",
      convolution);
  ops.composite(
      "aten::_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, float dropout_p=0., "
      "bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor output, Tensor logsumexp)",
      attention);
}

}  // namespace fusee
