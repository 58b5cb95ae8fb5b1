// An exponential is 2^n exp(r) with |r| <= ln(2) / 2. A logarithm is that of 2^e (1 + f) with 1 + f within a factor of
// sqrt(2) of 1, where log(1 + f) = 2 atanh(s) for s = f / (2 + f). Both have series that converge quickly there.

#include "kernel/ir/exponentials.h"

#include <cmath>
#include <numbers>

namespace fusee::kernel {
namespace {

using std::numbers::log2e;

constexpr LongConstant one{1, 0};
constexpr LongConstant ln_2{std::numbers::ln2, 2.3190468138462996e-17};
constexpr LongConstant log2_of_e{log2e, 2.0355273740931033e-17};
constexpr LongConstant log10_of_2{0.3010299956639812, -2.8037281277851704e-18};
constexpr LongConstant log10_of_e{std::numbers::log10e, 1.098319650216765e-17};
constexpr LongConstant two_thirds{2. / 3, 3.700743415417188e-17};

// Minimax fits for f32. tanh is x P(x²) / Q(x²) up to where it rounds to 1.
constexpr double exp_f32[] = {1, 1, 0.499999934, 0.166665206, 0.0416683879, 0.00836871561, 0.00138146016};
constexpr double tanh_numerator[] = {0.999999979, 0.133810292, 0.00349559219, 2.06091446e-05, 1.33547391e-08};
constexpr double tanh_denominator[] = {1, 0.467143448, 0.0258769979, 0.000328564126, 7.77659191e-07};

/// NaN stays.
Value clamped(Value x, double low, double high) { return smaller(larger(x, x.like(low)), x.like(high)); }
/// Beyond this range, the exponential and its half are 0 or infinite.
Value clamped(Value x) { return clamped(x, by_width(x, -104., -746.), by_width(x, 90., 711.)); }

/// A whole number `n`, as a float and in the low bits of an integer, to which `offset` is added there.
struct Exponent {
  Value n;
  Value bits;
};

Exponent nearest_to(Value x, double factor, int offset) {
  const double shift = rounder(x) + offset;
  const Value shifted = fma(x, x.like(factor), x.like(shift));
  return {shifted + -shift, bits_of(shifted)};
}

Value power_of_two(Value biased, Value like) { return bitcast(biased << mantissa_bits(like), like.dtype()); }

/// `x` times 2^n, where `bits` has `n` plus twice the bias. With two factors, the product can overflow or be subnormal.
Value scaled(Value x, Value bits) {
  // No sign can reach the bits that count, and AVX2 shifts 64 bits only without one.
  const Value half = bitcast(bitcast(bits, by_width(x, DType::u32, DType::u64)) >> 1, bits.dtype());
  return x * power_of_two(half, x) * power_of_two(bits - half, x);
}

Value remainder(Value x, Value n) {
  const DoubleWord step = ln_2.like(x);
  return fma(n, -step.low, fma(n, -step.high, x));
}

/// (exp(r) - 1 - r) / r²
Value exp_tail(Value r) {
  return series(r, by_width(r, 6, 12), [](int k) { return inverse_factorial(k + 2); });
}

Value small_exponential(Value r) {
  return r.dtype() == DType::f32 ? polynomial(r, exp_f32) : fma(r * r, exp_tail(r), r) + 1;
}

/// exp(x) / 2^halvings, which is finite for a little longer.
Value exponential(Value x, int halvings) {
  x = clamped(x);
  const Exponent exponent = nearest_to(x, log2e, 2 * exponent_bias(x) - halvings);
  return scaled(small_exponential(remainder(x, exponent.n)), exponent.bits);
}

/// A positive number as 2^e (1 + f).
struct Split {
  Value e;
  Value f;
};

Split split(Value x) {
  const int digits = mantissa_bits(x);
  const Value is_subnormal = x < std::ldexp(1, 1 - exponent_bias(x));
  const Value bits = bits_of(select(is_subnormal, x * std::ldexp(1, digits), x));
  const Value e = (bits - bits_of(x.like(std::numbers::sqrt2 / 2))) >> digits;
  // Through i32, since AVX2 converts nothing wider.
  const Value exponent = cast(cast(e, DType::i32), x.dtype());
  return {select(is_subnormal, exponent + -digits, exponent), bitcast(bits - (e << digits), x.dtype()) + -1};
}

/// The series of 2 atanh(s) / s in z = s², from its `first` term on, divided by z^first.
Value atanh_tail(Value z, int first, int last) {
  return series(z, last - first + 1, [&](int k) { return 2. / (2 * (first + k) + 1); });
}

/// The logarithm, where `x` is not a positive finite number.
Value at_edges(Value x, Value usual) {
  return select(equal(x, 0), -INFINITY, select(x < 0, NAN, select(x < INFINITY, usual, x)));
}

/// To the base in which 2 and e have these logarithms. `excess` is a little that is added to the natural one.
Value logarithm(Value x, const LongConstant& of_2, const LongConstant& of_e, std::optional<Value> excess = {}) {
  const auto [e, f] = split(x);
  const Value s = f / (f + 2);
  const Value z = s * s;
  // Since 2 s = f - s f, the term that matters is the exact f.
  const Value correction = s * fma(z, atanh_tail(z, 1, by_width(x, 4, 10)), -f);
  const DoubleWord per_octave = of_2.like(x);
  const DoubleWord factor = of_e.like(x);
  Value rest = fma(excess ? correction + *excess : correction, factor.high, e * per_octave.low);
  if (of_e.low != 0) rest = fma(f, factor.low, rest);
  return at_edges(x, fma(e, per_octave.high, fma(f, factor.high, rest)));
}

/// With some ten more bits, which a power needs since its exponent multiplies the error.
DoubleWord long_logarithm(Value x) {
  const auto [e, f] = split(x);
  const DoubleWord divisor = exact_sum(f.like(2), f);
  const Value inverse = 1 / divisor.high;
  const Value s = f * inverse;
  const Value s_low = fma(-s, divisor.low, fma(-s, divisor.high, f)) * inverse;
  const Value z = s * s;
  const DoubleWord cube = DoubleWord{z, fma(s, s, -z)} * s;
  const DoubleWord third = two_thirds.like(x);
  const DoubleWord second = cube * third.high;
  const Value later = fma(z, atanh_tail(z, 2, by_width(x, 6, 12)), third.low);
  const Value small = fma(cube.high, later, fma(s_low, fma(z, z.like(2), z.like(2)), second.low));
  const DoubleWord of_mantissa = exact_sum(s + s, second.high);
  const DoubleWord of_exponent = ln_2.like(x) * e;
  const DoubleWord sum = exact_sum(of_exponent.high, of_mantissa.high);
  return exact_sum(sum.high, sum.low + (of_exponent.low + (of_mantissa.low + small)));
}

/// log1p(x + root), where `root` is about `x` once that is so large that its square could overflow.
Value log1p_of_sum(Value x, Value root) {
  const Value is_huge = x > std::ldexp(1, mantissa_bits(x) + 2);
  const Value result = log1p(select(is_huge, x, x + root));
  return select(is_huge, result + std::numbers::ln2, result);
}

}  // namespace

Value exponential(Value x) { return exponential(x, 0); }

Value exponential(const DoubleWord& x) {
  const Value high = clamped(x.high);
  const Exponent exponent = nearest_to(high, log2e, 2 * exponent_bias(high));
  const DoubleWord step = ln_2.like(high);
  const Value r = fma(exponent.n, -step.high, high);
  const Value r_low = fma(exponent.n, -step.low, select(equal(high, x.high), x.low, high.like(0)));
  // Rounded only once at the result's size, so that powers which the dtype can hold come out exact.
  const DoubleWord start = exact_sum(r.like(1), r);
  const Value rest = fma(r * r, exp_tail(r), start.low);
  return scaled(start.high + fma(r_low, start.high + rest, rest), exponent.bits);
}

Value flushing_exponential(Value x) {
  x = larger(x, x.like(by_width(x, -88, -709)));  // Here the exponent's bits are 0, and so is the power.
  const Exponent exponent = nearest_to(x, log2e, exponent_bias(x));
  return small_exponential(remainder(x, exponent.n)) * power_of_two(exponent.bits, x);
}

Value rough_exponential(Value x, bool may_be_positive) {
  constexpr double exp2_to_four_digits[] = {1, 0.693282872, 0.242210986, 0.0550091704};
  x = larger(x, x.like(-88));
  if (may_be_positive) x = smaller(x, x.like(88.7));
  const Exponent exponent = nearest_to(x, log2e, exponent_bias(x));
  return polynomial(fma(x, x.like(log2e), -exponent.n), exp2_to_four_digits) * power_of_two(exponent.bits, x);
}

Value exp2(Value x) {
  const int bias = exponent_bias(x);
  x = clamped(x, -(bias + mantissa_bits(x) + 1), bias + 1);
  const Exponent exponent = nearest_to(x, 1, 2 * bias);
  return scaled(small_exponential((x - exponent.n) * std::numbers::ln2), exponent.bits);
}

Value expm1(Value x) {
  const Value inside = clamped(x, -40, by_width(x, 89, 710));
  const Exponent exponent = nearest_to(inside, log2e, exponent_bias(x) - 1);
  const Value r = remainder(inside, exponent.n);
  const Value small = fma(r * r, exp_tail(r), r);
  // Half of 2^n does not overflow before the result does.
  const Value half = power_of_two(exponent.bits, x);
  return copy_sign(select(equal(exponent.n, 0), small, fma(half, small, half + -0.5) * 2), x);
}

Value log(Value x) { return logarithm(x, ln_2, one); }
Value log2(Value x) { return logarithm(x, one, log2_of_e); }
Value log10(Value x) { return logarithm(x, log10_of_2, log10_of_e); }

Value log1p(Value x) {
  const DoubleWord sum = exact_sum(x.like(1), x);
  return select(equal(sum.high, 1), x, logarithm(sum.high, ln_2, one, sum.low / sum.high));
}

Value pow(Value x, Value y) {
  const Value size = magnitude(x);
  const DoubleWord logarithm = long_logarithm(size);
  const Value result = exponential(DoubleWord{at_edges(size, logarithm.high), logarithm.low} * y);
  const auto is_whole = [](Value number) { return equal(arithmetic(Prim::trunc, number), number); };
  const Value is_odd = is_whole(y) & !is_whole(y * 0.5);
  const Value is_complex = (x < 0) & (x > -INFINITY) & !is_whole(y);
  const Value positive = select(equal(y, 0) | equal(size, 1), 1, result);
  return select(is_complex, NAN, select(is_odd, copy_sign(positive, x), positive));
}

Value sinh(Value x) {
  const Value z = x * x;
  const Value near = fma(x * z, series(z, by_width(x, 4, 8), [](int k) { return inverse_factorial(2 * k + 3); }), x);
  const Value half = exponential(magnitude(x), 1);
  return select(z < 1, near, copy_sign(half - 0.25 / half, x));
}

Value cosh(Value x) {
  const Value half = exponential(magnitude(x), 1);
  return half + 0.25 / half;
}

Value tanh(Value x) {
  if (x.dtype() == DType::f64) {
    const Value growth = expm1(smaller(magnitude(x), x.like(20)) * 2);
    return copy_sign(growth / (growth + 2), x);
  }
  constexpr double limit = 9;
  const Value ratio = x * polynomial(x * x, tanh_numerator) / polynomial(x * x, tanh_denominator);
  // Rounding must not carry it past 1.
  return select(x > limit, 1, select(x < -limit, -1, clamped(ratio, -1, 1)));
}

Value asinh(Value x) {
  return copy_sign(log1p_of_sum(magnitude(x), x * x / (square_root(fma(x, x, x.like(1))) + 1)), x);
}

Value acosh(Value x) {
  const Value t = x + -1;
  return select(x < 1, NAN, log1p_of_sum(t, square_root(fma(t, t, t + t))));
}

Value atanh(Value x) {
  const Value size = magnitude(x);
  return copy_sign(log1p((size + size) / (1 - size)) * 0.5, x);
}

}  // namespace fusee::kernel
