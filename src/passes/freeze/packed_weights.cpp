#include "passes/freeze/packed_weights.h"

#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

constexpr int group = WeightFormat::group;
/// Weights are worked on as [panels, groups, group, width].
constexpr int within_group = 2;

struct Codes {
  Tensor codes;
  std::optional<Tensor> scales;
};

template <class T>
Tensor table(DType dtype, const std::vector<T>& numbers) {
  const std::string bytes(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(T));
  return call_primitive(Prim::constant, {}, {dtype, Shape{std::ssize(numbers)}, bytes});
}

Tensor shifts_of(const BitPlane& plane) {
  std::vector<int32_t> shifts;
  for (int k = 0; k < plane.per_word(); ++k) shifts.push_back(plane.shift_of(k));
  return placed_at(table(DType::i32, shifts), 3, 5);
}

Tensor bits_of(const Tensor& x, DType as) { return cast(call_primitive(Prim::bitcast, {x}, {as}), DType::i32); }

Tensor inverse_or_zero(const Tensor& x) { return where(less(abs(x), 1e-37), 0.0, 1.0 / x); }

Tensor nearest_levels(const Tensor& x, const WeightFormat& format) {
  return minimum(maximum(elementwise(Prim::round, x), -format.zero), format.zero - 1);
}

/// The largest weight is sent to several places near the lowest level, which has no opposite. For the codes that each
/// gives, least squares give a scale and its error, and the best is taken.
Tensor searched_scales(const Tensor& weights, const WeightFormat& format) {
  const Tensor highest = reduce(weights, {within_group}, "max");
  const Tensor lowest = reduce(weights, {within_group}, "min");
  const Tensor inverse = inverse_or_zero(where(less(highest, -lowest), lowest, highest));
  std::vector<float> places;
  for (float beyond : {0.0F, -0.5F, 0.5F, -1.0F, 1.0F}) places.push_back(beyond - static_cast<float>(format.zero));
  const Tensor trials = unsqueeze(inverse, within_group) * placed_at(table(DType::f32, places), within_group, 5);
  const Tensor each = unsqueeze(weights, within_group);
  // Rounding is written out twice, so that neither sum waits for it to be stored.
  const Tensor products = reduce(nearest_levels(each * trials, format) * each, {3}, "sum");
  const Tensor levels = elementwise(Prim::round, minimum(maximum(-each * trials, 1 - format.zero), format.zero));
  const Tensor squares = maximum(reduce(levels * levels, {3}, "sum"), 1);
  const auto trial = [&](const Tensor& x, int64_t number) {
    return squeeze(slice(x, within_group, number, 1), {within_group});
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

Codes as_integers(const Tensor& weights, const WeightFormat& format) {
  // With 8 bits a search gains nothing, and rounding the scale must not push the largest weight out of range.
  const Tensor scales = cast(
      format.bits == 8 ? reduce(abs(weights), {within_group}, "max") * (1 / 126.5) : searched_scales(weights, format),
      DType::bf16);
  const Tensor levels = nearest_levels(weights * inverse_or_zero(cast(scales, DType::f32)), format);
  // A weight that is not finite has made its scale so.
  return {cast(where(is_nan(levels), 0.0, levels), DType::i32) + format.zero, scales};
}

Codes as_fp8(const Tensor& weights) {
  constexpr double largest = 448;
  constexpr double smallest_normal = 1.0 / 64;
  const Tensor scales = reduce(abs(weights), {1, within_group}, "max") / largest;
  const Tensor x = weights * inverse_or_zero(scales);
  const Tensor normal =
      where(less(abs(x), smallest_normal), elementwise(Prim::round, x / smallest_normal) * smallest_normal, x);
  return {bits_of(cast(normal, DType::e4m3), DType::u8), scales};
}

Codes codes_of(const Tensor& weights, const WeightFormat& format) {
  if (format.is_integer()) return as_integers(weights, format);
  if (format.bits == 8) return as_fp8(weights);
  return {bits_of(cast(weights, DType::bf16), DType::u16)};
}

}  // namespace

Tensors pack_weights(const Tensor& matrix, const WeightFormat& format, int width) {
  const Sym panels = ceil_div(matrix.size(0), width);
  const Sym groups = ceil_div(matrix.size(1), group);
  const Tensor padded = pad(pad(cast(matrix, DType::f32), 0, 0, panels * width - matrix.size(0), 0.0), 1, 0,
                            groups * group - matrix.size(1), 0.0);
  // Turned once, so that all later passes have their lanes along the columns.
  const Tensor turned = permute(reshape(padded, {panels, width, groups, group}), {0, 2, 3, 1});
  if (format.bits == 32)
    return {reshape(call_primitive(Prim::bitcast, {turned}, {DType::i32}), {panels, groups * group, width})};
  const auto [codes, scales] =
      codes_of(call_primitive(Prim::copy, {turned}, {contiguous_strides(turned.sizes())}), format);
  Tensors planes;
  for (const BitPlane& plane : format.planes()) {
    Tensor fields = reshape(codes, {panels, groups, plane.bits, plane.per_word(), width});
    if (plane.bits != format.bits)
      fields = elementwise(Prim::shift_right, fields, plane.first) & ((1 << plane.bits) - 1);
    planes.push_back(squeeze(reduce(elementwise(Prim::shift_left, fields, shifts_of(plane)), {3}, "sum"), {3}));
  }
  Tensors packed{reshape(concat(planes, 2), {panels, groups * format.bits, width})};
  if (scales) packed.push_back(squeeze(*scales, {within_group}));
  return packed;
}

Tensor unpack_weights(const Tensors& packed, const WeightFormat& format, const Type& matrix) {
  const Sym panels = packed[0].size(0);
  const Sym groups = packed[0].size(1) / format.bits;
  const Sym width = packed[0].size(2);
  const Shape sizes{panels, groups, group, width};
  Tensors operands{format.has_scales() ? broadcast_to(unsqueeze(packed[1], within_group), sizes)
                                       : full({DType::f32, sizes}, 1.0)};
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
