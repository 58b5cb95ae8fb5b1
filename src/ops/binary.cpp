// Arithmetic, comparisons and logic on two or three operands, with type promotion.

#include <numbers>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"

namespace fusee {
namespace {

using Compute = Tensor (*)(const Tensor&, const Tensor&);
using Function = std::function<Tensor(const Operand&, const Operand&)>;

Tensor computed_in(DType dtype, const Operand& a, const Operand& b, Compute compute) {
  const Tensors operands = promoted({a, b}, dtype);
  return cast(compute(operands[0], operands[1]), dtype);
}

bool is_number(const Operand& operand) { return operand.tensor() == nullptr || operand.tensor()->is_wrapped_number; }
bool is_lone(const Operand& operand) {
  return is_number(operand) || (!follows_cuda() && operand.tensor()->numel() == 1);
}

/// In products and quotients eager does not round a lone right operand to half precision.
Tensor scaled_in(DType dtype, const Operand& a, const Operand& b, Compute compute) {
  if (!is_half(dtype) || !is_lone(b)) return computed_in(dtype, a, b, compute);
  return cast(computed_in(DType::f32, promoted({a}, dtype)[0], b, compute), dtype);
}

Function promoting(Compute compute) {
  return [compute](const Operand& a, const Operand& b) { return computed_in(result_type({a, b}), a, b, compute); };
}

Function real_valued(Compute compute) {
  return [compute](const Operand& a, const Operand& b) {
    return computed_in(floating(result_type({a, b})), a, b, compute);
  };
}

Function comparing(Prim op, bool swapped) {
  return [=](const Operand& a, const Operand& b) {
    const Tensors operands = promoted({a, b}, promote(result_type({a, b}), DType::u8));
    return elementwise(op, operands[swapped ? 1 : 0], operands[swapped ? 0 : 1]);
  };
}

template <Prim op>
Tensor primitive(const Tensor& a, const Tensor& b) {
  return elementwise(op, a, b);
}

template <Prim op>
Tensor add_multiple(const Operand& a, const Operand& b, const Operand& alpha) {
  const DType dtype = result_type({a, b});
  // CUDA does not round a number to half precision.
  const bool keeps_number = follows_cuda() && (is_number(a) || is_number(b));
  const auto rounded = [&](const Operand& x) { return is_number(x) ? x : Operand(cast(*x.tensor(), dtype)); };
  const Tensors operands =
      keeps_number ? promoted({rounded(a), rounded(b)}, compute_type(dtype)) : promoted({a, b}, dtype);
  return cast(elementwise(op, operands[0], scaled(operands[1], alpha)), dtype);
}

Tensor subtract_from(const Operand& a, const Operand& b, const Operand& alpha) {
  return add_multiple<Prim::sub>(b, a, alpha);
}

Tensor multiply(const Operand& a, const Operand& b) {
  return scaled_in(result_type({a, b}), a, b, primitive<Prim::mul>);
}

/// Whether C's remainder lies on the other side of zero from the divisor, where Python's does not.
Tensor overshoots(const Tensor& rest, const Tensor& divisor) {
  return not_equal(rest, 0) & (less(rest, 0) ^ less(divisor, 0));
}

Tensor remainder(const Tensor& a, const Tensor& b) {
  const Tensor rest = elementwise(Prim::rem, a, b);
  return where(overshoots(rest, b), rest + b, rest);
}

Tensor floor_quotient(const Tensor& a, const Tensor& b) {
  const Tensor rest = elementwise(Prim::rem, a, b);
  const Tensor correction = cast(overshoots(rest, b), a.dtype());
  const Tensor quotient = a / b;
  if (!is_float(a.dtype())) return quotient - correction;
  // The rounded quotient may reach a whole number that the true one does not, so this starts from the exact remainder.
  const Tensor nearly_whole = (a - rest) / b - correction;
  const Tensor below = elementwise(Prim::floor, nearly_whole);
  const Tensor whole = where(less(0.5, nearly_whole - below), below + 1, below);
  return where(equal(b, 0), quotient, where(equal(nearly_whole, 0), quotient * 0, whole));
}

Tensor truncated_quotient(const Tensor& a, const Tensor& b) {
  return is_float(a.dtype()) ? elementwise(Prim::trunc, a / b) : a / b;
}

Tensor divide(const Operand& a, const Operand& b, const std::optional<std::string>& rounding) {
  const DType dtype = result_type({a, b});
  if (!rounding) return scaled_in(floating(dtype), a, b, primitive<Prim::div>);
  if (*rounding == "floor") return scaled_in(dtype, a, b, floor_quotient);
  if (!is_half(dtype) || is_lone(b)) return scaled_in(dtype, a, b, truncated_quotient);
  // Here eager rounds the quotient to half precision before it truncates.
  return widened(computed_in(dtype, a, b, primitive<Prim::div>),
                 [](const Tensor& v) { return elementwise(Prim::trunc, v); });
}

/// By squaring, over the exponent's lowest `bits`. Only 1 and -1 have negative powers that are not 0.
Tensor integer_power(const Tensor& base, const Tensor& exponent, int64_t bits) {
  Tensor result = full(base.type, 1);
  Tensor square = base;
  for (int64_t bit = 0; bit < bits; ++bit) {
    result = where(not_equal(exponent & (int64_t{1} << bit), 0), result * square, result);
    square = square * square;
  }
  return where(less(exponent, 0) & not_equal(abs(base), 1), 0, result);
}

Tensor raise(const Operand& base, const Operand& exponent) {
  const DType dtype = result_type({base, exponent});
  require<Unsupported>(dtype != DType::boolean, "bools have no powers");
  const std::optional<double> constant = exponent.constant();
  if (constant && (is_float(part_type(dtype)) || (*constant >= 0 && *constant <= 3)))
    return cast(power(promoted({base}, dtype)[0], *constant), dtype);
  const Tensors operands = promoted({base, exponent}, dtype);
  if (is_float(part_type(dtype))) return cast(libm("pow", operands[0], operands[1]), dtype);
  require<Unsupported>(constant.value_or(0) >= 0, "integers have no negative powers");
  const int64_t bits = 8 * byte_size(dtype);
  return integer_power(operands[0], operands[1],
                       constant ? std::min<int64_t>(bits, std::bit_width(static_cast<uint64_t>(*constant))) : bits);
}

Tensor lerp(const Tensor& start, const Tensor& end, const Operand& weight) {
  const Tensor from = widen(start);
  const Tensor to = widen(end);
  const Tensor share = promoted({weight}, from.dtype())[0];
  // Starting from the nearer end makes both ends exact.
  const Tensor is_near = less(abs(share), 0.5);
  return cast(where(is_near, from, to) + where(is_near, share, share - 1) * (to - from), start.dtype());
}

template <Prim op>
Tensor add_combined(const Tensor& x, const Tensor& a, const Tensor& b, const Operand& factor) {
  const DType dtype = result_type({x, a, b});
  const Tensors operands = promoted({x, a, b}, dtype);
  return cast(operands[0] + elementwise(op, scaled(operands[1], factor), operands[2]), dtype);
}

template <bool in_base_two>
Tensor log_add_exp(const Tensor& a, const Tensor& b) {
  const Tensor gap = -abs(a - b);
  const Tensor gain = in_base_two ? libm("log1p", libm("exp2", gap)) * std::numbers::log2e : libm("log1p", exp(gap));
  return where(equal(a, b) & equal(abs(a), infinity), a, maximum(a, b) + gain);
}

/// `x * log(y)` or `x * log(1 + y)`, which an `x` of 0 makes 0.
template <bool adds_one>
Tensor times_logarithm(const Tensor& x, const Tensor& y) {
  return where(equal(x, 0) & ~is_nan(y), 0, x * libm(adds_one ? "log1p" : "log", y));
}

Tensor times_power_of_two(const Tensor& x, const Tensor& exponent) {
  if (!is_float(x.dtype()) || is_float(exponent.dtype())) return multiply(x, raise(2., exponent));
  // In three factors, since one could overflow. Beyond the limit every result is 0 or infinite.
  constexpr int limit = 2200;
  const Tensor whole = minimum(maximum(cast(exponent, DType::f64), -limit), limit);
  const Tensor third = elementwise(Prim::trunc, whole / 3);
  const Tensor factor = libm("exp2", third);
  return cast(cast(x, DType::f64) * libm("exp2", whole - 2 * third) * factor * factor, x.dtype());
}

Tensor next_after(const Operand& a, const Operand& b) {
  const DType dtype = result_type({a, b});
  require<Unsupported>(dtype == DType::f32 || dtype == DType::f64, "only f32 and f64 have a next number");
  return computed_in(dtype, a, b, [](const Tensor& from, const Tensor& to) { return libm("nextafter", from, to); });
}

void define(Registry& ops, std::string_view name, const Function& function) {
  ops.composite(fmt::format("aten::{}(Tensor self, Tensor other) -> Tensor", name), function);
}

/// The overloads for a tensor and for a number on the right.
void define_both(Registry& ops, std::string_view name, const Function& function,
                 std::string_view scalar_overload = "Scalar") {
  define(ops, fmt::format("{}.Tensor", name), function);
  ops.composite(fmt::format("aten::{}.{}(Tensor self, Scalar other) -> Tensor", name, scalar_overload), function);
}

/// Those two, and the one for a number on the left.
void define_all(Registry& ops, std::string_view name, const Function& function,
                std::string_view scalar_overload = "Scalar") {
  define_both(ops, name, function, scalar_overload);
  ops.composite(fmt::format("aten::{}.Scalar_Tensor(Scalar self, Tensor other) -> Tensor", name), function);
}

void define_arithmetic(Registry& ops) {
  for (const auto& [name, function] :
       {std::pair{"add", &add_multiple<Prim::add>}, {"sub", &add_multiple<Prim::sub>}, {"rsub", &subtract_from}}) {
    ops.composite(fmt::format("aten::{}.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor", name),
                  function);
    ops.composite(fmt::format("aten::{}.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor", name), function);
  }
  define_both(ops, "mul", multiply);
  define_both(ops, "div", [](const Operand& a, const Operand& b) { return divide(a, b, std::nullopt); });
  ops.composite("aten::div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode) -> Tensor", divide);
  ops.composite("aten::div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor", divide);
  const Function floor_division = [](const Operand& a, const Operand& b) { return divide(a, b, "floor"); };
  define(ops, "floor_divide", floor_division);
  ops.composite("aten::floor_divide.Scalar(Tensor self, Scalar other) -> Tensor", floor_division);
  define_all(ops, "remainder", promoting(remainder));
  define_both(ops, "fmod", promoting(primitive<Prim::rem>));

  ops.composite("aten::pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor", raise);
  ops.composite("aten::pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor", raise);
  ops.composite("aten::pow.Scalar(Scalar self, Tensor exponent) -> Tensor", raise);
  define(ops, "atan2", real_valued([](const Tensor& a, const Tensor& b) { return libm("atan2", a, b); }));
  define(ops, "hypot", real_valued([](const Tensor& a, const Tensor& b) { return libm("hypot", a, b); }));
  define_both(ops, "copysign", real_valued([](const Tensor& a, const Tensor& b) { return libm("copysign", a, b); }));

  define(ops, "maximum", promoting(primitive<Prim::maximum>));
  define(ops, "minimum", promoting(primitive<Prim::minimum>));
  define(ops, "fmax", promoting([](const Tensor& a, const Tensor& b) { return where(is_nan(b) | less(b, a), a, b); }));
  define(ops, "fmin", promoting([](const Tensor& a, const Tensor& b) { return where(is_nan(b) | less(a, b), a, b); }));

  ops.composite("aten::lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor", lerp);
  ops.composite("aten::lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor", lerp);
  ops.composite("aten::addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
                add_combined<Prim::mul>);
  ops.composite("aten::addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
                add_combined<Prim::div>);
}

void define_rare(Registry& ops) {
  define(ops, "logaddexp", real_valued(log_add_exp<false>));
  define(ops, "logaddexp2", real_valued(log_add_exp<true>));
  define(ops, "nextafter", next_after);
  ops.composite("aten::ldexp.Tensor(Tensor self, Tensor other) -> Tensor", times_power_of_two);
  ops.composite("aten::heaviside(Tensor self, Tensor values) -> Tensor", [](const Tensor& x, const Tensor& at_zero) {
    const Tensor v = widen(cast(x, promote(x.dtype(), DType::u8)));
    return where(equal(v, 0), cast(at_zero, x.dtype()), cast(less(0, v), x.dtype()));
  });
  for (const char* start :
       {"Tensor(Tensor self, Tensor", "Scalar_Self(Scalar self, Tensor", "Scalar_Other(Tensor self, Scalar"})
    ops.composite(fmt::format("aten::xlogy.{} other) -> Tensor", start), real_valued(times_logarithm<false>));
  for (const char* start :
       {"(Tensor self, Tensor", ".self_scalar(Scalar self, Tensor", ".other_scalar(Tensor self, Scalar"})
    ops.composite(fmt::format("aten::special_xlog1py{} other) -> Tensor", start), real_valued(times_logarithm<true>));
}

void define_logic(Registry& ops) {
  define_both(ops, "eq", comparing(Prim::equal, false));
  define_both(ops, "ne", comparing(Prim::not_equal, false));
  define_both(ops, "lt", comparing(Prim::less, false));
  define_both(ops, "le", comparing(Prim::less_equal, false));
  define_both(ops, "gt", comparing(Prim::less, true));
  define_both(ops, "ge", comparing(Prim::less_equal, true));

  for (const auto& [name, compute] : {std::pair{"and", &primitive<Prim::bit_and>},
                                      {"or", &primitive<Prim::bit_or>},
                                      {"xor", &primitive<Prim::bit_xor>}}) {
    define_all(ops, fmt::format("bitwise_{}", name), promoting(compute));
    define(ops, fmt::format("logical_{}", name), [compute = compute](const Operand& a, const Operand& b) {
      return computed_in(DType::boolean, a, b, compute);
    });
  }
  define_all(ops, "bitwise_left_shift", promoting(primitive<Prim::shift_left>), "Tensor_Scalar");
  define_all(ops, "bitwise_right_shift", promoting(primitive<Prim::shift_right>), "Tensor_Scalar");
  define_both(ops, "__lshift__", promoting(primitive<Prim::shift_left>));
  define_both(ops, "__rshift__", promoting(primitive<Prim::shift_right>));
}

}  // namespace

void define_binary(Registry& ops) {
  define_arithmetic(ops);
  define_rare(ops);
  define_logic(ops);
}

}  // namespace fusee
