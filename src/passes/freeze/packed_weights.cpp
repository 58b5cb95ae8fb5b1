#include "passes/freeze/packed_weights.h"

#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "passes/freeze/constant_table.h"

namespace fusee {
namespace {

constexpr int group = WeightFormat::group;
/// Weights are worked on as [panels, blocks, block, width], where a block shares a scale.
constexpr int within_block = 2;

struct Codes {
  Tensor codes;
  std::optional<Tensor> scales;
};

Tensor shifts_of(const BitPlane& plane) {
  std::vector<int32_t> shifts;
  for (int k = 0; k < plane.per_word(); ++k) shifts.push_back(plane.shift_of(k));
  return placed_at(constant_table({DType::i32, {std::ssize(shifts)}}, shifts), 3, 5);
}

Tensor bits_of(const Tensor& x, DType as) { return cast(call_primitive(Prim::bitcast, {x}, {as}), DType::i32); }

Tensor inverse_or_zero(const Tensor& x) { return where(less(abs(x), 1e-37), 0.0, 1.0 / x); }

/// For a format with levels: of the one that is nearest, its integer or else its code.
Tensor nearest_in_table(const Tensor& x, const WeightFormat& format, bool as_code) {
  const auto entry = [&](size_t code) { return as_code ? static_cast<double>(code) : double{1} * format.levels[code]; };
  Tensor nearest = full(x.type, entry(0));
  for (size_t code = 1; code < format.levels.size(); ++code)
    nearest = where(less((format.levels[code - 1] + format.levels[code]) / 2.0, x), entry(code), nearest);
  return nearest;
}

Tensor nearest_levels(const Tensor& x, const WeightFormat& format) {
  if (!format.levels.empty()) return nearest_in_table(x, format, false);
  return minimum(maximum(elementwise(Prim::round, x), -format.zero), format.zero - 1);
}

/// The largest weight is sent to several places near the lowest level, which has no opposite, or the highest. For the
/// codes that each gives, least squares give a scale and its error, and the best is taken.
Tensor searched_scales(const Tensor& weights, const WeightFormat& format) {
  const Tensor highest = reduce(weights, {within_block}, "max");
  const Tensor lowest = reduce(weights, {within_block}, "min");
  const Tensor inverse = inverse_or_zero(where(less(highest, -lowest), lowest, highest));
  std::vector<float> places{-29, -32, -35, 28, 31};
  for (size_t i = 0; format.levels.empty() && i < places.size(); ++i)
    places[i] = static_cast<float>(i) / 2 - 1 - static_cast<float>(format.zero);
  const Tensor trials = unsqueeze(inverse, within_block) *
                        placed_at(constant_table({DType::f32, {std::ssize(places)}}, places), within_block, 5);
  const Tensor each = unsqueeze(weights, within_block);
  // Rounding is written out twice, so that neither sum waits for it to be stored.
  const Tensor products = reduce(nearest_levels(each * trials, format) * each, {3}, "sum");
  const Tensor levels = nearest_levels(-each * -trials, format);
  const Tensor squares = maximum(reduce(levels * levels, {3}, "sum"), 1);
  const auto trial = [&](const Tensor& x, int64_t number) {
    return squeeze(slice(x, within_block, number, 1), {within_block});
  };
  Tensor best = trial(products, 0) / trial(squares, 0);
  Tensor best_gain = abs(trial(products, 0)) * rsqrt(trial(squares, 0));
  for (int64_t number = 1; number < std::ssize(places); ++number) {
    const Tensor gain = abs(trial(products, number)) * rsqrt(trial(squares, number));
    best = where(less(best_gain, gain), trial(products, number) / trial(squares, number), best);
    best_gain = maximum(best_gain, gain);
  }
  return best;
}

/// A scale for a whole column is f32.
Codes as_integers(const Tensor& weights, const WeightFormat& format, DType scale_dtype) {
  // With 8 bits a search gains nothing, and rounding the scale must not push the largest weight out of range.
  const double largest = scale_dtype == DType::f32 ? 127 : 126.5;
  const Tensor scales = cast(
      format.bits == 8 ? reduce(abs(weights), {within_block}, "max") * (1 / largest) : searched_scales(weights, format),
      scale_dtype);
  const Tensor x = weights * inverse_or_zero(cast(scales, DType::f32));
  if (!format.levels.empty()) return {cast(nearest_in_table(x, format, true), DType::i32), scales};
  // A weight that is not finite has made its scale so.
  const Tensor levels = nearest_levels(x, format);
  const Tensor integers = cast(where(is_nan(levels), 0.0, levels), DType::i32);
  return {format.has_sign() ? integers & 0xff : integers + format.zero, scales};
}

Codes as_fp8(const Tensor& weights) {
  constexpr double largest = 448;
  constexpr double smallest_normal = 1.0 / 64;
  const Tensor scales = reduce(abs(weights), {within_block}, "max") / largest;
  const Tensor x = weights * inverse_or_zero(scales);
  const Tensor normal =
      where(less(abs(x), smallest_normal), elementwise(Prim::round, x / smallest_normal) * smallest_normal, x);
  return {bits_of(cast(normal, DType::e4m3), DType::u8), scales};
}

Codes codes_of(const Tensor& weights, const WeightFormat& format, int block) {
  if (format.is_integer()) return as_integers(weights, format, block == 0 ? DType::f32 : DType::bf16);
  if (format.bits == 8) return as_fp8(weights);
  return {bits_of(cast(weights, DType::bf16), DType::u16)};
}

}  // namespace

Tensors pack_weights(const Tensor& matrix, const WeightFormat& format, int width, int block) {
  const Sym panels = ceil_div(matrix.size(0), width);
  const Sym groups = ceil_div(matrix.size(1), group);
  const Tensor padded = pad(pad(cast(matrix, DType::f32), 0, 0, panels * width - matrix.size(0), 0.0), 1, 0,
                            groups * group - matrix.size(1), 0.0);
  // Turned once, so that all later passes have their lanes along the columns.
  const Sym length = !format.has_scales() ? group : block == 0 ? groups * group : block;
  const Tensor turned = permute(reshape(padded, {panels, width, groups * group / length, length}), {0, 2, 3, 1});
  if (format.bits == 32)
    return {reshape(call_primitive(Prim::bitcast, {turned}, {DType::i32}), {panels, groups * group, width})};
  const auto [codes, scales] =
      codes_of(call_primitive(Prim::copy, {turned}, {contiguous_strides(turned.sizes())}), format, block);
  Tensors planes;
  for (const BitPlane& plane : format.planes()) {
    Tensor fields = reshape(codes, {panels, groups, plane.bits, plane.per_word(), width});
    if (plane.bits != format.bits)
      fields = elementwise(Prim::shift_right, fields, plane.first) & ((1 << plane.bits) - 1);
    planes.push_back(squeeze(reduce(elementwise(Prim::shift_left, fields, shifts_of(plane)), {3}, "sum"), {3}));
  }
  Tensors packed{reshape(concat(planes, 2), {panels, groups * format.bits, width})};
  if (scales) packed.push_back(squeeze(*scales, {within_block}));
  return packed;
}

Tensor pack_bytes(const Tensor& matrix) {
  constexpr int width = WeightFormat::panel_width;
  const Sym panels = ceil_div(matrix.size(0), width);
  const Sym depth = round_up(matrix.size(1), group);
  const Tensor padded = pad(pad(matrix, 0, 0, panels * width - matrix.size(0), 0), 1, 0, depth - matrix.size(1), 0);
  const Tensor turned = transpose(reshape(padded, {panels, width, depth}), 1, 2);
  const auto byte = [&](int number) {
    return cast(cast(slice(turned, 1, number, depth / 4, 4), DType::u8), DType::i32);
  };
  Tensor words = byte(0);
  for (int number = 1; number < 4; ++number) words = words | elementwise(Prim::shift_left, byte(number), 8 * number);
  return words;
}

Tensor unpack_weights(const Tensors& packed, const WeightFormat& format, const Type& matrix) {
  const Sym panels = packed[0].size(0);
  const Sym groups = packed[0].size(1) / format.bits;
  const Sym width = packed[0].size(2);
  const Shape sizes{panels, groups, group, width};
  Tensors operands{full({DType::f32, sizes}, 1.0)};
  if (format.has_scales()) {
    const Sym blocks = packed[1].size(1);
    const Tensor scales = reshape(packed[1], {panels, blocks, 1, 1, width});
    operands[0] = reshape(broadcast_to(scales, {panels, blocks, groups / blocks, group, width}), sizes);
  }
  for (const BitPlane& plane : format.planes()) {
    const Tensor words = slice(reshape(packed[0], {panels, groups, format.bits, 1, width}), 2, plane.first, plane.bits);
    for (const Tensor& part : {words, shifts_of(plane)})
      operands.push_back(reshape(broadcast_to(part, {panels, groups, plane.bits, plane.per_word(), width}), sizes));
  }
  const Tensor weights = call_primitive(Prim::dequantize, operands, {std::string(format.name), matrix.dtype});
  const Tensor padded = reshape(permute(weights, {0, 3, 1, 2}), {panels * width, groups * group});
  return slice(slice(padded, 0, 0, matrix.sizes[0]), 1, 0, matrix.sizes[1]);
}

}  // namespace fusee
