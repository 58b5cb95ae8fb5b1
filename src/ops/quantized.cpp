// Operators of models that are quantised already: those of PT2E, and products with weights in bytes.
// Each rounds where eager does, since a last bit can change a code. `multiply_bytes` finds the integer products.

#include <limits>

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;

// Unlike C++'s operators on tensors, these promote as PyTorch does.
Tensor add(const Tensor& a, const Tensor& b) { return operators().at("aten::add.Tensor").call(a, b); }
Tensor sub(const Tensor& a, const Tensor& b) { return operators().at("aten::sub.Tensor").call(a, b); }
Tensor mul(const Tensor& a, const Tensor& b) { return operators().at("aten::mul.Tensor").call(a, b); }
Tensor mm(const Tensor& a, const Tensor& b) { return operators().at("aten::mm").call(a, b); }

Tensor rounded(const Tensor& x) {
  return widened(x, [](const Tensor& v) { return elementwise(Prim::round, v); });
}

Tensor inverse(const Tensor& x) {
  return widened(x, [](const Tensor& v) { return 1.0 / v; });
}

Tensor clamped(const Tensor& x, const Operand& lowest, const Operand& highest) {
  return widened(x, [&](const Tensor& v) { return minimum(maximum(v, lowest), highest); });
}

/// What `item` gives, in the dtype in which arithmetic on `dtype` takes it.
Operand number_for(DType dtype, const Operand& x) {
  return x.tensor() != nullptr ? cast(reshape(*x.tensor(), {}), compute_type(dtype)) : x;
}

Tensor quantize_per_tensor(const Tensor& x, const Operand& scale, const Operand& zero_point, const Operand& lowest,
                           const Operand& highest, DType dtype) {
  const auto number = [](const Operand& given) { return number_for(DType::f32, given); };
  // The inverse is taken in f64.
  const Operand factor =
      scale.constant() ? Operand(1 / *scale.constant()) : 1.0 / full({DType::f64}, number_for(DType::f64, scale));
  return cast(clamped(rounded(widen(x) * number(factor)) + number(zero_point), number(lowest), number(highest)), dtype);
}

Tensor dequantize_per_tensor(const Tensor& codes, const Operand& scale, const Operand& zero_point, Ignored, Ignored,
                             Ignored, std::optional<DType> given) {
  const DType dtype = given.value_or(DType::f32);
  const Tensor levels = cast(widen(cast(codes, dtype)) - number_for(dtype, zero_point), dtype);
  return cast(widen(levels) * number_for(dtype, scale), dtype);
}

Tensor along(int axis, const Tensor& x, const Tensor& each) {
  return placed_at(each, wrap_dim(axis, x.rank()), x.rank());
}

Tensor quantize_per_channel(const Tensor& x, const Tensor& scales, const Tensor& zero_points, int axis, int64_t lowest,
                            int64_t highest, DType dtype) {
  const Tensor levels = rounded(mul(widen(x), along(axis, x, inverse(scales))));
  return cast(clamped(add(levels, along(axis, x, zero_points)), lowest, highest), dtype);
}

Tensor dequantized(const Tensor& codes, const Tensor& scales, const MaybeTensor& zero_points, DType dtype) {
  return cast(mul(zero_points ? sub(codes, *zero_points) : codes, scales), dtype);
}

Tensor dequantize_per_channel(const Tensor& codes, const Tensor& scales, MaybeTensor zero_points, int axis, Ignored,
                              Ignored, Ignored, std::optional<DType> dtype) {
  if (zero_points) zero_points = along(axis, codes, *zero_points);
  return dequantized(codes, along(axis, codes, scales), zero_points, dtype.value_or(DType::f32));
}

Tensor quantize_per_token(const Tensor& x, const Tensor& scales, const Tensor& zero_points, int64_t lowest,
                          int64_t highest, DType dtype) {
  return cast(clamped(rounded(add(mul(x, inverse(scales)), zero_points)), lowest, highest), dtype);
}

/// [rows, groups, group]. A group that is longer than a row is the whole row.
Tensor in_groups(const Tensor& matrix, int64_t group) {
  return reshape(matrix, {matrix.size(0), ceil_div(matrix.size(1), group), min(matrix.size(1), Sym(group))});
}

Tensor for_each_of(const Tensor& groups, const Tensor& values) {
  return reshape(values, with_size(groups.sizes(), 2, 1));
}

Tensor quantize_per_group(const Tensor& x, const Tensor& scales, const Tensor& zero_points, int64_t lowest,
                          int64_t highest, DType dtype, int64_t group) {
  const Tensor groups = in_groups(x, group);
  return reshape(
      quantize_per_token(groups, for_each_of(groups, scales), for_each_of(groups, zero_points), lowest, highest, dtype),
      x.sizes());
}

Tensor dequantize_per_group(const Tensor& codes, const Tensor& scales, MaybeTensor zero_points, Ignored, Ignored,
                            Ignored, int64_t group, DType dtype) {
  const Tensor groups = in_groups(codes, group);
  if (zero_points) zero_points = for_each_of(groups, *zero_points);
  return reshape(dequantized(groups, for_each_of(groups, scales), zero_points, dtype), codes.sizes());
}

/// The extremes of each row, widened to take in 0.
struct Extremes {
  explicit Extremes(const Tensor& rows)
      : lowest(minimum(reduce(widen(rows), {rows.rank() - 1}, "min"), 0)),
        highest(maximum(reduce(widen(rows), {rows.rank() - 1}, "max"), 0)) {}

  Tensor lowest;
  Tensor highest;
};

/// Eager computes in the dtype of `like`, and so rounds each step to it.
Tensor as_in(const Tensor& like, const Tensor& x) { return widen(cast(x, like.dtype())); }

Tensors choose_parameters(const Tensor& x, int64_t lowest, int64_t highest, double least_scale, Ignored) {
  const Extremes range(reshape(x, {x.numel()}));
  const Tensor scale = maximum(as_in(x, as_in(x, range.highest - range.lowest) / (highest - lowest)), least_scale);
  const Tensor zero_point = clamped(lowest - rounded(range.lowest / scale), lowest, highest);
  return {cast(scale, DType::f64), cast(zero_point, DType::i64)};
}

Tensors choose_symmetric(const Tensor& x, int64_t lowest, int64_t highest, double least_scale, DType dtype) {
  const Tensor largest = reduce(abs(widen(reshape(x, {x.numel()}))), {0}, "max");
  const Tensor scale = maximum(as_in(x, largest / (static_cast<double>(highest - lowest) / 2)), least_scale);
  return {cast(scale, DType::f64), full({DType::i64, {1}}, dtype == DType::u8 ? 128 : 0)};
}

Tensors choose_per_token(const Tensor& x, DType dtype) {
  require<Unsupported>(dtype == DType::i8, "it has no kernel for {}", name_of(dtype));
  const DType result = x.dtype() == DType::f16 ? DType::f32 : x.dtype();
  const Tensor largest = maximum(reduce(abs(widen(x)), {x.rank() - 1}, "max"), 1e-5);
  const Tensor scales = cast(widen(cast(largest, result)) / 127, result);
  return {scales, full(scales.type, 0)};
}

Tensors choose_asymmetric_per_token(const Tensor& x) {
  const Extremes range(x);
  const Tensor step = as_in(x, as_in(x, range.highest - range.lowest) / 255);
  const Tensor scales = as_in(x, maximum(step, double{std::numeric_limits<float>::epsilon()}));
  const Tensor low = as_in(x, range.lowest / scales);
  const Tensor high = as_in(x, range.highest / scales);
  // The zero point follows from the extreme whose level has the smaller error.
  const Tensor zero_points = where(less(0, as_in(x, low - 128) + as_in(x, high + 127)), -128 - low, 127 - high);
  return {cast(scales, DType::f64), cast(rounded(clamped(as_in(x, zero_points), -128, 127)), DType::i64)};
}

}  // namespace

void define_quantized(Registry& ops) {
  ops.composite("aten::_int_mm(Tensor self, Tensor mat2) -> Tensor",
                [](const Tensor& a, const Tensor& b) { return mm(cast(a, DType::i32), cast(b, DType::i32)); });
  ops.composite("aten::_weight_int8pack_mm(Tensor self, Tensor mat2, Tensor scales) -> Tensor",
                [](const Tensor& x, const Tensor& codes, const Tensor& scales) {
                  return cast(mm(widen(x), cast(transpose(codes, 0, 1), DType::f32)) * widen(scales), x.dtype());
                });

  const auto define = [&](std::string_view schema, auto function) {
    ops.composite(fmt::format("quantized_decomposed::{}", schema), function);
  };
  for (const char* start :
       {"(Tensor input, Scalar scale, Scalar zero_point, Scalar quant_min, Scalar quant_max",
        ".tensor(Tensor input, Tensor scale, Tensor zero_point, Scalar quant_min, Scalar quant_max",
        ".tensor2(Tensor input, Tensor scale, Tensor zero_point, Tensor quant_min, Tensor quant_max"}) {
    define(fmt::format("quantize_per_tensor{}, ScalarType dtype) -> Tensor", start), quantize_per_tensor);
    define(fmt::format("dequantize_per_tensor{}, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor", start),
           dequantize_per_tensor);
  }
  define(
      "quantize_per_channel(Tensor input, Tensor scales, Tensor zero_points, int axis, int quant_min, int quant_max, "
      "ScalarType dtype) -> Tensor",
      quantize_per_channel);
  define(
      "dequantize_per_channel(Tensor input, Tensor scales, Tensor? zero_points, int axis, int quant_min, "
      "int quant_max, ScalarType dtype, *, ScalarType? out_dtype=None) -> Tensor",
      dequantize_per_channel);
  define(
      "quantize_per_token(Tensor input, Tensor scales, Tensor zero_points, int quant_min, int quant_max, "
      "ScalarType dtype) -> Tensor",
      quantize_per_token);
  define(
      "dequantize_per_token(Tensor input, Tensor scales, Tensor zero_points, int quant_min, int quant_max, "
      "ScalarType dtype, ScalarType output_dtype) -> Tensor",
      [](const Tensor& codes, const Tensor& scales, const Tensor& zero_points, Ignored, Ignored, Ignored, DType dtype) {
        return dequantized(codes, scales, zero_points, dtype);
      });
  define(
      "quantize_per_channel_group(Tensor input, Tensor scales, Tensor zero_points, int quant_min, int quant_max, "
      "ScalarType dtype, int group_size) -> Tensor",
      quantize_per_group);
  define(
      "dequantize_per_channel_group(Tensor input, Tensor scales, Tensor? zero_points, int quant_min, int quant_max, "
      "ScalarType dtype, int group_size, ScalarType output_dtype) -> Tensor",
      dequantize_per_group);
  constexpr std::string_view choosing =
      "(Tensor input, int quant_min, int quant_max, float eps, ScalarType dtype) -> (Tensor, Tensor)";
  define(fmt::format("choose_qparams.tensor{}", choosing), choose_parameters);
  define(fmt::format("choose_qparams_symmetric.tensor{}", choosing), choose_symmetric);
  define("choose_qparams_per_token(Tensor input, ScalarType dtype) -> (Tensor, Tensor)", choose_per_token);
  for (const char* name : {"choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl"})
    define(fmt::format("{}(Tensor input, ScalarType dtype) -> (Tensor, Tensor)", name), choose_asymmetric_per_token);
  define("convert_element_type.no_fuse(Tensor input, ScalarType dtype) -> Tensor", cast);
}

}  // namespace fusee
