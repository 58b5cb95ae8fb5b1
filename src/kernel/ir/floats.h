// What the vector forms of C's math functions share. All of it works in both f32 and f64.
#pragma once

#include <span>

#include "kernel/ir/builder.h"

namespace fusee::kernel {

inline Value operator-(Value a) { return arithmetic(Prim::neg, a); }
inline Value operator-(double a, Value b) { return b.like(a) - b; }
inline Value operator/(double a, Value b) { return b.like(a) / b; }
inline Value operator<(Value a, double b) { return a < a.like(b); }
inline Value operator>(Value a, double b) { return a.like(b) < a; }
inline Value equal(Value a, double b) { return equal(a, a.like(b)); }
inline Value select(Value condition, double if_true, Value if_false) {
  return select(condition, if_false.like(if_true), if_false);
}
inline Value magnitude(Value x) { return arithmetic(Prim::abs, x); }
inline Value square_root(Value x) { return arithmetic(Prim::sqrt, x); }

template <class T>
T by_width(Value x, T for_f32, T for_f64) {
  return x.dtype() == DType::f32 ? for_f32 : for_f64;
}
inline int mantissa_bits(Value x) { return by_width(x, 23, 52); }
inline int exponent_bias(Value x) { return by_width(x, 127, 1023); }
/// Adding this rounds a number to a whole one, which is then in the low bits.
inline double rounder(Value x) { return by_width(x, 0x3p22, 0x3p51); }
inline Value bits_of(Value x) { return bitcast(x, by_width(x, DType::i32, DType::i64)); }

Value has_sign(Value x);
Value copy_sign(Value size, Value sign);

/// The lowest power comes first.
using Coefficients = std::span<const double>;
Value polynomial(Value x, Coefficients coefficients);
/// The polynomial with `terms` terms whose `k`-th coefficient is `coefficient(k)`.
Value series(Value x, int terms, FunctionRef<double(int)> coefficient);
double inverse_factorial(int n);

/// A number with twice the digits of its dtype, as a sum.
struct DoubleWord {
  Value high;
  Value low;

  Value rounded() const { return high + low; }
};

/// A constant with twice the digits of f64.
struct LongConstant {
  double high;
  double low;

  DoubleWord like(Value x) const;
};

/// Exact, if `a` is 0 or at least as large as `b`.
DoubleWord exact_sum(Value a, Value b);
DoubleWord operator*(const DoubleWord& a, Value b);

/// C's function `name`, as it is called for doubles. A CPU calls it once for each lane.
Value libm(const std::string& name, std::span<const Value> operands);
/// `usual`, but C's function in the lanes where `is_rare` holds.
Value libm_where(Value is_rare, const std::string& name, std::span<const Value> operands, Value usual);

}  // namespace fusee::kernel
