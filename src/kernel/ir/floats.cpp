#include "kernel/ir/floats.h"

#include <algorithm>

namespace fusee::kernel {
namespace {

/// Horner's rule is one chain of dependent instructions. From this length on, two chains of half the length are used.
constexpr size_t long_polynomial = 12;

/// Every `step`-th coefficient, counted from the first.
Value horner(Value x, Coefficients coefficients, size_t step) {
  size_t i = (coefficients.size() - 1) / step * step;
  Value sum = x.like(coefficients[i]);
  for (; i > 0; i -= step) sum = fma(sum, x, x.like(coefficients[i - step]));
  return sum;
}

}  // namespace

Value has_sign(Value x) { return bits_of(x) < 0; }

Value copy_sign(Value size, Value sign) {
  return bitcast(bits_of(magnitude(size)) | (bits_of(sign) & bits_of(sign.like(-0.0))), size.dtype());
}

Value polynomial(Value x, Coefficients coefficients) {
  if (coefficients.size() < long_polynomial) return horner(x, coefficients, 1);
  // The two chains may cancel, so the largest terms are added one by one.
  constexpr size_t leading = 4;
  const Coefficients rest = coefficients.subspan(leading);
  Value sum = fma(horner(x * x, rest.subspan(1), 2), x, horner(x * x, rest, 2));
  for (size_t i = leading; i-- > 0;) sum = fma(sum, x, x.like(coefficients[i]));
  return sum;
}

Value series(Value x, int terms, FunctionRef<double(int)> coefficient) {
  std::vector<double> coefficients(terms);
  for (int k = 0; k < terms; ++k) coefficients[k] = coefficient(k);
  return polynomial(x, coefficients);
}

double inverse_factorial(int n) {
  double factorial = 1;
  for (int k = 2; k <= n; ++k) factorial *= k;
  return 1 / factorial;
}

DoubleWord LongConstant::like(Value x) const {
  const double first = by_width<double>(x, static_cast<float>(high), high);
  return {x.like(first), x.like(high - first + low)};
}

DoubleWord exact_sum(Value a, Value b) {
  const Value sum = a + b;
  return {sum, b - (sum - a)};
}

DoubleWord operator*(const DoubleWord& a, Value b) {
  const Value product = a.high * b;
  return {product, fma(a.low, b, fma(a.high, b, -product))};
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

Value libm_where(Value is_rare, const std::string& name, std::span<const Value> operands, Value usual) {
  const Variable result(usual);
  usual.builder->rarely(any(is_rare), [&] { result.set(select(is_rare, libm(name, operands), usual)); });
  return result.get();
}

}  // namespace fusee::kernel
