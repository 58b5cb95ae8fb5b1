// Operators for data that is kept in fewer bits than it is computed in: views as another dtype, and products of fp8.

#include <algorithm>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor view_as(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  require<Unsupported>(dtype != DType::boolean, "a view as bool could hold bytes other than 0 and 1");
  const int64_t size = byte_size(dtype);
  if (size == byte_size(x.dtype())) return call_primitive(Prim::bitcast, {x}, {dtype});
  require(x.rank() > 0 && assume_equal(x.size(-1) * byte_size(x.dtype()) % size, 0),
          "a view as {} needs rows that are a multiple of {} bytes long", name_of(dtype), size);
  return call_primitive(Prim::repack, {x}, {dtype});
}

/// `lines` is the shape of a scale for each row, or for each column.
Tensor scale_for(const Tensor& scale, const Shape& lines) {
  require<Unsupported>(scale.dtype() == DType::f32, "it has no kernel for scales in {}", name_of(scale.dtype()));
  if (scale.numel() == 1) return reshape(scale, {1, 1});
  require<Unsupported>(std::ranges::equal(scale.sizes(), lines, assume_equal), "it has no kernel for scales by blocks");
  return scale;
}

Tensor scaled_product(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
                      const std::optional<Tensor>& bias, const std::optional<Tensor>& scale_result,
                      const std::optional<DType>& out_dtype) {
  const DType dtype = out_dtype.value_or(a.dtype());
  require<Unsupported>(is_fp8(a.dtype()) && is_fp8(b.dtype()), "it has no kernel for factors other than fp8");
  require<Unsupported>(!scale_result || !is_fp8(dtype), "what `scale_result` does depends on PyTorch's library");
  // Only factors that stay in fp8 may go to its tensor cores, which sum less exactly than f32 does.
  const Tensor sums = a.numel() == 0 || b.numel() == 0 ? full({DType::f32, {a.size(0), b.size(1)}}, 0)
                                                       : call_primitive(Prim::matmul, {a, b});
  const Tensor result = sums * scale_for(scale_a, {a.size(0), 1}) * scale_for(scale_b, {1, b.size(1)});
  return cast(bias ? result + cast(reshape(*bias, {b.size(1)}), DType::f32) : result, dtype);
}

}  // namespace

void define_bits(Registry& ops) {
  ops.composite("aten::view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)", view_as);
  ops.composite(
      "aten::_scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
      "Tensor? scale_result=None, ScalarType? out_dtype=None, bool use_fast_accum=False) -> Tensor",
      scaled_product);
}

}  // namespace fusee
