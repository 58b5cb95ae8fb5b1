// An angle is reduced to n quarter turns and a rest of at most an eighth, by Cody and Waite's method with fused
// multiply-adds. The rare angles for which three words of pi are too few go to libm.

#include "kernel/ir/trigonometry.h"

#include <cmath>
#include <numbers>

namespace fusee::kernel {
namespace {

using std::numbers::pi;

constexpr LongConstant half_pi{pi / 2, 6.123233995736766e-17};
/// Of pi / 2, after the two that `half_pi` has in the dtype.
double third_word(Value x) { return by_width(x, -1.7151244994428829e-15, -1.4973849048591698e-33); }

// Chebyshev fits of (f(x) - x) / x³ in x², for atan up to 1 and for asin up to 1/2.
constexpr double atan_f32[] = {-0.333333317, 0.199997393,  -0.142785687, 0.110337641,   -0.0865688043,
                               0.0625016944, -0.035871539, 0.0135077714, -0.00238699732};
constexpr double atan_f64[] = {
    -0.3333333333333333,    0.1999999999999753,    -0.14285714285384132,    0.11111111093490827,
    -0.09090908590891934,   0.07692298971033217,   -0.06666564699289104,    0.05881506877793656,
    -0.052579733342841106,  0.04737749579527779,   -0.04260356632601652,    0.03749486812535247,
    -0.031277189066996385,  0.023696731580048622,  -0.015535152475414177,   0.008368931178450162,
    -0.0034958859739163094, 0.0010496035084968515, -0.00019996189377901382, 1.806195461861215e-05};
constexpr double asin_f32[] = {0.166666724, 0.0749885507, 0.0450013801, 0.0265545422, 0.0380850236};
constexpr double asin_f64[] = {0.16666666666666669, 0.07499999999998433,  0.04464285714635543,  0.030381944138531247,
                               0.02237217294214989, 0.017352392720869973, 0.013971212973552933, 0.011479177415184906,
                               0.01032281435018578, 0.005457506718640358, 0.01740087944269402,  -0.014851887071247204,
                               0.028757851367421566};

/// The sine and cosine of what is left of an angle after the `quarters`, which are in the low bits.
struct Reduced {
  Value quarters;
  Value sine;
  Value cosine;
};

Reduced reduce(Value x) {
  const Value shifted = fma(x, x.like(2 / pi), x.like(rounder(x)));
  const Value n = shifted + -rounder(x);
  const DoubleWord quarter = half_pi.like(x);
  const Value first = fma(n, -quarter.high, x);
  const DoubleWord second = DoubleWord{quarter.low, x.like(third_word(x))} * n;
  const Value r = first - second.high;
  const Value r_low = first - r - second.high - second.low;
  const Value z = r * r;
  const auto tail = [&](int terms, int power) {
    return series(z, terms, [&](int k) { return (k % 2 == 0 ? -1 : 1) * inverse_factorial(2 * k + power); });
  };
  return {bits_of(shifted), r + fma(r * z, tail(by_width(x, 4, 8), 3), r_low),
          fma(z, tail(by_width(x, 5, 8), 2), -(r * r_low)) + 1};
}

Value is_odd(Value quarters) { return !equal(quarters & quarters.like(1), 0); }

Value sine_after(const Reduced& angle, int more_quarters) {
  const Value quarters = angle.quarters + more_quarters;
  const Value size = select(is_odd(quarters), angle.cosine, angle.sine);
  const Value sign = (quarters & quarters.like(2)) << by_width(size, 30, 62);
  return bitcast(bits_of(size) ^ sign, size.dtype());
}

Value or_libm(const std::string& name, Value x, Value usual) {
  return libm_where(magnitude(x) > by_width(x, 0x1p20, 0x1p40), name, {&x, 1}, usual);
}

/// `quarters` times pi / 2, less `x`.
Value complement(int quarters, Value x) {
  const DoubleWord whole = LongConstant{half_pi.high * quarters, half_pi.low * quarters}.like(x);
  return whole.high - (x - whole.low);
}

/// The arcsine of |x| up to 1/2, and beyond that half of its arccosine.
Value small_arcsine(Value x, Value is_large) {
  const Value z = select(is_large, (1 - magnitude(x)) * 0.5, x * x);
  const Value sine = select(is_large, square_root(z), magnitude(x));
  return fma(sine * z, polynomial(z, by_width<Coefficients>(x, asin_f32, asin_f64)), sine);
}

}  // namespace

// The sums lose the sign of a zero.
Value sin(Value x) { return or_libm("sin", x, select(equal(x, 0), x, sine_after(reduce(x), 0))); }
Value cos(Value x) { return or_libm("cos", x, sine_after(reduce(x), 1)); }

Value tan(Value x) {
  const Reduced angle = reduce(x);
  const Value swaps = is_odd(angle.quarters);
  const Value ratio = select(swaps, -angle.cosine, angle.sine) / select(swaps, angle.sine, angle.cosine);
  return or_libm("tan", x, select(equal(x, 0), x, ratio));
}

Value asin(Value x) {
  const Value is_large = magnitude(x) > 0.5;
  const Value angle = small_arcsine(x, is_large);
  return copy_sign(select(is_large, complement(1, angle + angle), angle), x);
}

Value acos(Value x) {
  const Value is_large = magnitude(x) > 0.5;
  const Value angle = small_arcsine(x, is_large);
  return select(is_large, select(x < 0, complement(2, angle + angle), angle + angle),
                complement(1, copy_sign(angle, x)));
}

Value atan(Value x) { return atan2(x, x.like(1)); }

Value atan2(Value y, Value x) {
  const Value run = magnitude(x);
  const Value rise = magnitude(y);
  const Value is_steep = run < rise;
  // Two zeros or two infinities have an angle, but no quotient.
  const Value slope = select(equal(run, rise), select(equal(run, 0), run, run.like(1)),
                             select(is_steep, run, rise) / select(is_steep, rise, run));
  const Value z = slope * slope;
  const Value flat = fma(slope * z, polynomial(z, by_width<Coefficients>(x, atan_f32, atan_f64)), slope);
  const Value angle = select(is_steep, complement(1, flat), flat);
  return copy_sign(select(has_sign(x), complement(2, angle), angle), y);
}

Value hypot(Value x, Value y) {
  // A power of two keeps the squares from overflowing, and from losing digits.
  const Value size = larger(magnitude(x), magnitude(y));
  const double limit = std::ldexp(1, exponent_bias(x) / 3);
  const auto scale = [&](int sign) {
    const double factor = std::ldexp(1, sign * exponent_bias(x) * 3 / 4);
    return select(size > limit, 1 / factor, select(size < 1 / limit, factor, x.like(1)));
  };
  const Value a = x * scale(1);
  const Value b = y * scale(1);
  const Value is_infinite = equal(magnitude(x), INFINITY) | equal(magnitude(y), INFINITY);
  return select(is_infinite, INFINITY, square_root(fma(a, a, b * b)) * scale(-1));
}

}  // namespace fusee::kernel
