// Matrix products and attention.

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
  if (!is_float(part_type(a.dtype())))
    return squeeze(reduce(unsqueeze(a, -1) * unsqueeze(b, -3), {last}, "sum"), {last});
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

Tensor product_as(const Tensor& a, const Tensor& b, DType dtype) { return cast(wide_product(a, b), dtype); }

/// With a `beta` of 0 the addend is not read, so that its NaNs do not spread.
template <Tensor (*multiply)(const Tensor&, const Tensor&)>
Tensor added_as(const Tensor& addend, const Tensor& a, const Tensor& b, DType dtype, double beta, double alpha) {
  const Tensor result = scaled(multiply(a, b), alpha);
  return cast(beta == 0 ? result : result + full(result.type, scaled(widen(addend), beta)), dtype);
}

template <Tensor (*multiply)(const Tensor&, const Tensor&)>
Tensor added_to(const Tensor& addend, const Tensor& a, const Tensor& b, double beta, double alpha) {
  return added_as<multiply>(addend, a, b, a.dtype(), beta, alpha);
}

/// The sizes of matrices of this height and width.
Shape batched(Shape batch, const Sym& height, const Sym& width) {
  batch.insert(batch.end(), {height, width});
  return batch;
}

Shape batch_of(const Tensor& x) { return {x.sizes().begin(), x.sizes().end() - 2}; }

/// The primitive's operands. Query heads that share a key head become a batch dimension of their own, along which keys
/// and values repeat.
Tensors attention_operands(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& mask,
                           const Shape& batch, bool is_grouped) {
  Shape split = batch;
  if (is_grouped) {
    split.back() = k.size(-3);
    split.push_back(batch.back() / k.size(-3));
  }
  const auto per_query = [&](const Tensor& x, const Sym& width) {
    return reshape(broadcast_to(x, batched(batch, q.size(-2), width)), batched(split, q.size(-2), width));
  };
  const auto shared = [&](const Tensor& x) {
    return broadcast_to(is_grouped ? unsqueeze(widen(x), -3) : widen(x), batched(split, k.size(-2), x.size(-1)));
  };
  Tensors operands{per_query(widen(q), q.size(-1)), shared(k), shared(v)};
  if (mask)
    operands.push_back(per_query(is_float(mask->dtype()) ? cast(*mask, operands[0].dtype()) : *mask, k.size(-2)));
  return operands;
}

double scale_of(const Tensor& q, std::optional<double> given) {
  return given ? *given : 1 / std::sqrt(static_cast<double>(specialize(q.size(-1))));
}

Tensor attention(const Tensor& q, Tensor k, Tensor v, const std::optional<Tensor>& mask, double dropout, bool causal,
                 std::optional<double> scale, bool may_group) {
  require<Unsupported>(dropout == 0, "attention with dropout has no kernel");
  require<Unsupported>(is_float(q.dtype()), "attention needs floating-point operands");
  may_group = may_group && q.rank() > 2 && k.rank() > 2 && v.rank() > 2 && k.numel() != 0 && v.numel() != 0;
  if (may_group && !is_equal(k.size(-3), v.size(-3)))
    for (Tensor* x : {&k, &v}) {
      const Tensor lifted = unsqueeze(*x, -3);
      *x = reshape(broadcast_to(lifted, with_size(lifted.sizes(), lifted.rank() - 3, q.size(-3) / x->size(-3))),
                   with_size(x->sizes(), x->rank() - 3, q.size(-3)));
    }
  const bool is_grouped = may_group && !is_equal(q.size(-3), k.size(-3));
  Shape batch = broadcast_shapes(batch_of(k), batch_of(v));
  if (is_grouped) batch.back() = 1;
  batch = broadcast_shapes(batch_of(q), batch);

  const Shape sizes = batched(batch, q.size(-2), v.size(-1));
  if (q.numel() == 0 || k.numel() == 0 || v.numel() == 0) return full({q.dtype(), sizes}, 0);
  const Tensor result = call_primitive(Prim::attention, attention_operands(q, k, v, mask, batch, is_grouped),
                                       {scale_of(q, scale), causal, true, -infinity});
  return cast(reshape(result, sizes), q.dtype());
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

Tensors attention_for_cpu(const Tensor& q, const Tensor& k, const Tensor& v, double dropout, bool causal,
                          const std::optional<Tensor>& mask, std::optional<double> scale) {
  require<Unsupported>(q.rank() == 4 && (!mask || is_float(mask->dtype())),
                       "attention needs operands of rank 4 and an additive mask");
  const Tensor result = attention(q, k, v, mask, dropout, causal, scale, true);
  const Shape rows{q.size(0), q.size(1), q.size(2)};
  if (q.numel() == 0 || k.numel() == 0) return {result, full({compute_type(q.dtype()), rows}, 0)};
  const Tensors operands = attention_operands(q, k, v, mask, batch_of(q), !is_equal(q.size(1), k.size(1)));
  return {result, reshape(log_normalizers(operands, scale_of(q, scale), causal), rows)};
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
  for (const char* name : {"mm", "bmm"})
    ops.composite(fmt::format("aten::{}.dtype(Tensor self, Tensor mat2, ScalarType out_dtype) -> Tensor", name),
                  product_as);
  for (const char* start :
       {"addmm.dtype(Tensor self, Tensor mat1, Tensor mat2", "baddbmm.dtype(Tensor self, Tensor batch1, Tensor batch2"})
    ops.composite(fmt::format("aten::{}, ScalarType out_dtype, *, Scalar beta=1, Scalar alpha=1) -> Tensor", start),
                  added_as<wide_product>);
  ops.composite("aten::addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
                added_to<wide_vector_product>);
  ops.composite(
      "aten::_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, float dropout_p=0., "
      "bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor output, Tensor logsumexp)",
      attention_for_cpu);
  ops.composite(
      "aten::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
      "float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
      attention);
}

}  // namespace fusee
