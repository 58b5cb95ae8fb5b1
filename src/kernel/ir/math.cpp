#include "kernel/ir/math.h"

#include <array>
#include <cmath>
#include <numbers>

#include "graph/weight_format.h"
#include "kernel/ir/exponentials.h"
#include "kernel/ir/special_functions.h"
#include "kernel/ir/trigonometry.h"

namespace fusee::kernel {
namespace {

/// While the quotient is a whole number that the dtype holds, one fused multiply-add gives the exact remainder.
Value fmod(Value a, Value b) {
  const Value divisor = magnitude(b);
  const Value times = arithmetic(Prim::trunc, magnitude(a) / divisor);
  const Value rest = fma(-times, divisor, magnitude(a));
  // The division may have rounded up to the next whole number.
  const Value usual = copy_sign(select(rest < 0, rest + divisor, rest), a);
  return libm_where((times > std::ldexp(1, mantissa_bits(a))) | equal(divisor, INFINITY), "fmod", std::array{a, b},
                    usual);
}

template <class Function>
struct VectorForm {
  std::string_view name;
  Function* function;
};

constexpr VectorForm<Value(Value)> unary_forms[] = {
    {"exp", exponential}, {"exp2", exp2}, {"expm1", expm1}, {"log", log},      {"log2", log2},   {"log10", log10},
    {"log1p", log1p},     {"sinh", sinh}, {"cosh", cosh},   {"tanh", tanh},    {"asinh", asinh}, {"acosh", acosh},
    {"atanh", atanh},     {"sin", sin},   {"cos", cos},     {"tan", tan},      {"asin", asin},   {"acos", acos},
    {"atan", atan},       {"erf", erf},   {"erfc", erfc},   {"lgamma", lgamma}};
constexpr VectorForm<Value(Value, Value)> binary_forms[] = {
    {"pow", pow}, {"atan2", atan2}, {"hypot", hypot}, {"fmod", fmod}, {"copysign", copy_sign}};

/// C's function `name`. A GPU's own functions are inlined, and are the ones that eager uses there.
Value math_function(const std::string& name, std::span<const Value> operands) {
  if (operands[0].builder->for_gpu) return libm(name, operands);
  for (const auto& form : unary_forms)
    if (form.name == name && operands.size() == 1) return form.function(operands[0]);
  for (const auto& form : binary_forms)
    if (form.name == name && operands.size() == 2) return form.function(operands[0], operands[1]);
  return libm(name, operands);
}

Value error_function(Value x) { return math_function("erf", {&x, 1}); }

Value hyperbolic_tangent(Value x) {
  const Value result = math_function("tanh", {&x, 1});
  if (!x.builder->for_gpu) return result;
  // OpenCL's may stop short of 1, which GELU would multiply by a large x.
  const double limit = by_width(x, 10, 20);
  return select(x > limit, 1, select(x < -limit, -1, result));
}

Value gelu(Value x, bool use_tanh) {
  constexpr double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Value step = use_tanh ? hyperbolic_tangent(x * fma(x * x, x.like(scale * 0.044715), x.like(scale)))
                              : error_function(x * (std::numbers::sqrt2 / 2));
  return x * fma(step, x.like(0.5), x.like(0.5));
}

/// Within 0.0006 of either form.
Value rough_gelu(Value x) {
  // A minimax fit of the normal distribution, less a half and over x, that reaches 0 and 1 at the limit.
  constexpr double limit = 3.75;
  constexpr double fit[] = {0.396303344,     -0.0623836873,  0.00777217374,
                            -0.000605233267, 2.60099457e-05, -4.66846505e-07};
  x = larger(x, x.like(-limit));
  const Value within = smaller(x, x.like(limit));
  return x * fma(within, polynomial(within * within, fit), x.like(0.5));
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
  if (!format.levels.empty()) {
    Value level = code.like(format.levels[0]);
    for (int each = 1; each < std::ssize(format.levels); ++each)
      level = select(equal(code, code.like(each)), code.like(format.levels[each]), level);
    return cast(level, DType::f32);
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

Value exp_of_negative(Value x) { return x.builder->for_gpu ? libm("exp", {&x, 1}) : flushing_exponential(x); }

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
      return math_function("exp", operands);
    case Prim::tanh:
      return hyperbolic_tangent(a);
    case Prim::erf:
      return error_function(a);
    case Prim::gelu:
      return gelu(a, node.uses_tanh());
    case Prim::approximate:
      return node.function() == "gelu" ? rough_gelu(a) : rough_exponential(a, true);
    case Prim::libm:
      return math_function(node.function(), operands);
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
      return is_float(a.dtype()) ? math_function("fmod", operands) : integer_division(node.op, a, b);
    default:
      return operands.size() == 1 ? arithmetic(node.op, a) : arithmetic(node.op, a, b);
  }
}

}  // namespace fusee::kernel
