#include "kernel/ir/math.h"

#include <algorithm>
#include <numbers>

#include "graph/weight_format.h"

namespace fusee::kernel {
namespace {

// Minimax fits for f32, lowest power first. erf and tanh are x P(x²) / Q(x²) up to where they round to 1.
constexpr double exp_series[] = {1, 1, 0.499999934, 0.166665206, 0.0416683879, 0.00836871561, 0.00138146016};
constexpr double erf_numerator[] = {1.12837915,   0.189667099,    0.0526681221,
                                    0.0037383585, 0.000285062586, 2.06647271e-06};
constexpr double erf_denominator[] = {1, 0.501420872, 0.113819074, 0.0149143021, 0.00115737937, 3.8270035e-05};
constexpr double erf_limit = 3.9;
constexpr double tanh_numerator[] = {0.999999979, 0.133810292, 0.00349559219, 2.06091446e-05, 1.33547391e-08};
constexpr double tanh_denominator[] = {1, 0.467143448, 0.0258769979, 0.000328564126, 7.77659191e-07};
constexpr double tanh_limit = 9;

constexpr int mantissa_bits = 23;
constexpr int exponent_bias = 127;
/// Adding this rounds an f32 to a whole number, which is then in the low bits.
constexpr double rounder = 3 << (mantissa_bits - 1);

Value polynomial(Value x, std::span<const double> coefficients) {
  Value sum = x.like(coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = fma(sum, x, x.like(coefficients[i]));
  return sum;
}

Value libm(const std::string& name, std::span<const Value> operands) {
  Builder& builder = *operands[0].builder;
  const int lanes = std::ranges::max(operands, {}, &Value::lanes).lanes();
  const std::string typed = operands[0].dtype() == DType::f32 ? name + "f" : name;
  if (builder.for_gpu) return call_libm(typed, {operands.begin(), operands.end()});
  const auto call_for = [&](Value lane) {
    std::vector<Value> scalars;
    for (Value operand : operands) scalars.push_back(extract(operand, lane));
    return call_libm(typed, scalars);
  };
  if (lanes == 1) return call_for(builder.integer(0));
  const Variable result(splat(operands[0].like(0), lanes));
  builder.repeat(builder.integer(0), builder.integer(lanes), [&](Value lane) {
    result.set(
        select(equal(builder.lane_numbers(lanes, DType::i32), cast(lane, DType::i32)), call_for(lane), result.get()));
  });
  return result.get();
}

/// A GPU's own functions are inlined, and are the ones that eager uses there.
bool leaves_to_libm(Value x) { return x.dtype() == DType::f64 || x.builder->for_gpu; }

/// exp(x - n ln 2). The logarithm is in two parts, of which the first has few bits, so that its product is exact.
Value exp_of_remainder(Value x, Value n) {
  constexpr double high_part = 0.693359375;
  return polynomial(fma(n, x.like(high_part - std::numbers::ln2), fma(n, x.like(-high_part), x)), exp_series);
}

Value exponential(Value x) {
  if (leaves_to_libm(x)) return libm("exp", {&x, 1});
  x = smaller(larger(x, x.like(-104)), x.like(89));
  const Value shifted = fma(x, x.like(std::numbers::log2e), x.like(rounder + 2 * exponent_bias));
  // 2^n comes as two factors, so that the product can overflow or be subnormal.
  const Value exponents = bitcast(shifted, DType::i32);
  const Value half = exponents >> 1;
  const auto power = [](Value exponent) { return bitcast(exponent << mantissa_bits, DType::f32); };
  return exp_of_remainder(x, shifted + -(rounder + 2 * exponent_bias)) * power(half) * power(exponents - half);
}

Value saturating(Value x, std::span<const double> numerator, std::span<const double> denominator, double limit) {
  const Value square = x * x;
  const Value ratio = x * polynomial(square, numerator) / polynomial(square, denominator);
  return select(x.like(limit) < x, x.like(1), select(x < x.like(-limit), x.like(-1), ratio));
}

Value error_function(Value x) {
  return leaves_to_libm(x) ? libm("erf", {&x, 1}) : saturating(x, erf_numerator, erf_denominator, erf_limit);
}

Value hyperbolic_tangent(Value x) {
  if (x.builder->for_gpu) {
    // OpenCL's may stop short of 1, which GELU would multiply by a large x.
    const Value limit = x.like(x.dtype() == DType::f64 ? 20 : 10);
    return select(limit < x, x.like(1), select(x < arithmetic(Prim::neg, limit), x.like(-1), libm("tanh", {&x, 1})));
  }
  if (leaves_to_libm(x)) return libm("tanh", {&x, 1});
  // Rounding must not carry it past 1.
  return smaller(larger(saturating(x, tanh_numerator, tanh_denominator, tanh_limit), x.like(-1)), x.like(1));
}

Value gelu(Value x, bool use_tanh) {
  constexpr double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Value step = use_tanh ? hyperbolic_tangent(x * fma(x * x, x.like(scale * 0.044715), x.like(scale)))
                              : error_function(x * (std::numbers::sqrt2 / 2));
  return x * fma(step, x.like(0.5), x.like(0.5));
}

/// Processors trap on a divisor of 0, and on -1 when the quotient overflows.
Value integer_division(Prim op, Value a, Value b) {
  const Value negates = is_signed_integer(a.dtype()) ? equal(b, b.like(-1)) : a.builder->integer(0, DType::boolean);
  const Value result = arithmetic(op, a, select(negates | equal(b, b.like(0)), b.like(1), b));
  return op == Prim::div ? select(negates, arithmetic(Prim::neg, a), result) : result;
}

Value shift(Prim op, Value a, Value count) {
  const Value last = count.like(static_cast<double>(byte_size(a.dtype()) * 8 - 1));
  const Value in_range = (count.like(0) <= count) & (count <= last);
  const Value shifted = arithmetic(op, a, select(in_range, count, last));
  return op == Prim::shift_right && is_signed_integer(a.dtype()) ? shifted : select(in_range, shifted, a.like(0));
}

/// A weight before it is scaled, from a word and a shift for each plane.
Value weight_in(const WeightFormat& format, std::span<const Value> fields) {
  if (format.bits == 32) return bitcast(fields[0], DType::f32);
  Value code = fields[0].like(0);
  for (const BitPlane& plane : format.planes()) {
    code = code |
           ((arithmetic(Prim::shift_right, fields[0], fields[1]) & code.like((1 << plane.bits) - 1)) << plane.first);
    fields = fields.subspan(2);
  }
  if (format.is_integer()) return cast(code + -format.zero, DType::f32);
  return format.bits == 16 ? bitcast(code << 16, DType::f32)
                           : cast(bitcast(cast(code, DType::u8), DType::e4m3), DType::f32);
}

}  // namespace

Value maximum(Value a, Value b) { return is_float(a.dtype()) ? select(is_nan(b), b, larger(a, b)) : larger(a, b); }
Value minimum(Value a, Value b) { return is_float(a.dtype()) ? select(is_nan(b), b, smaller(a, b)) : smaller(a, b); }

Value combine(const std::string& kind, Value a, Value b) {
  if (a.dtype() == DType::boolean) return kind == "sum" || kind == "max" ? a | b : a & b;
  if (kind == "sum" || kind == "prod") return kind == "sum" ? a + b : a * b;
  return kind == "max" ? maximum(a, b) : minimum(a, b);
}

Value exp_of_negative(Value x) {
  if (leaves_to_libm(x)) return exponential(x);
  x = larger(x, x.like(-88));  // Here the exponent's bits are 0, and so is the power.
  const Value shifted = fma(x, x.like(std::numbers::log2e), x.like(rounder + exponent_bias));
  return exp_of_remainder(x, shifted + -(rounder + exponent_bias)) *
         bitcast(bitcast(shifted, DType::i32) << mantissa_bits, DType::f32);
}

Value apply_elementwise(const Node& node, std::span<const Value> operands) {
  const Value a = operands.front();
  const Value b = operands.back();
  switch (node.op) {
    case Prim::cast:
      return cast(a, node.type.dtype);
    case Prim::bitcast:
      return bitcast(a.dtype() == DType::boolean ? cast(a, DType::u8) : a, node.type.dtype);
    case Prim::where:
      return select(a, operands[1], b);
    case Prim::dequantize:
      return cast(weight_in(weight_format(node.format()), operands.subspan(1)) * cast(a, DType::f32), node.type.dtype);
    case Prim::exp:
      return exponential(a);
    case Prim::tanh:
      return hyperbolic_tangent(a);
    case Prim::erf:
      return error_function(a);
    case Prim::gelu:
      return gelu(a, node.uses_tanh());
    case Prim::libm:
      return libm(node.function(), operands);
    case Prim::maximum:
      return maximum(a, b);
    case Prim::minimum:
      return minimum(a, b);
    case Prim::shift_left:
    case Prim::shift_right:
      return shift(node.op, a, b);
    case Prim::div:
      return is_float(a.dtype()) ? a / b : integer_division(node.op, a, b);
    case Prim::rem:
      return is_float(a.dtype()) ? libm("fmod", operands) : integer_division(node.op, a, b);
    default:
      return operands.size() == 1 ? arithmetic(node.op, a) : arithmetic(node.op, a, b);
  }
}

}  // namespace fusee::kernel
