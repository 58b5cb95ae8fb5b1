#include "kernel/ir/special_functions.h"

#include <cmath>
#include <numbers>

#include "kernel/ir/exponentials.h"

namespace fusee::kernel {
namespace {

using std::numbers::pi;

// A minimax fit for f32: erf is x P(x²) / Q(x²) up to where it rounds to 1.
constexpr double erf_numerator[] = {1.12837915,   0.189667099,    0.0526681221,
                                    0.0037383585, 0.000285062586, 2.06647271e-06};
constexpr double erf_denominator[] = {1, 0.501420872, 0.113819074, 0.0149143021, 0.00115737937, 3.8270035e-05};
constexpr double erf_limit = 3.9;
// A Chebyshev fit of erf(x) / x in x², up to 1.
constexpr double erf_f64[] = {1.1283791670955126,      -0.37612638903183543,   0.11283791670945006,
                              -0.02686617064323777,    0.0052239776071164225,  -0.0008548325975389692,
                              0.00012055294904839707,  -1.492473690741966e-05, 1.6447424703317362e-06,
                              -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10};
// Chebyshev fits of (1 + 2 x) exp(x²) erfc(x) in (x - 4) / (x + 4), up to where erfc underflows. That function, which
// Shepherd and Laframboise chose, is nearly constant.
constexpr double erfc_f32[] = {1.23299513,    -0.139621045, 0.0153775138,  0.0680926533,  -0.100994527,  0.0938259612,
                               -0.0666024213, 0.0364255631, -0.0159890129, 0.00690645461, 0.000842882018};
constexpr double erfc_f64[] = {
    1.2329951186255526,     -0.13962111684056286,   0.015379652102620996,    0.06809705425473468,
    -0.10103906603636773,   0.0937328349968727,     -0.06633036581115447,    0.03716751556148306,
    -0.016197734063710445,  0.005031969762284736,   -0.0007577733091379332,  -0.00019925552619520982,
    0.00015062210715057866, -2.440316536962711e-05, -1.1224436722701745e-05, 5.718019430428633e-06,
    3.00822697160671e-07,   -8.355403600708081e-07, 6.309931892048124e-08,   1.1579545491817747e-07,
    -7.770852409868655e-09, -1.387063343675277e-08, -1.8822551750393533e-09};
/// Stirling's series, in 1 / x² and after a factor of 1 / x.
constexpr double stirling[] = {1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188, -691. / 360360, 1. / 156};
/// From here on, that series has 15 digits.
constexpr int stirling_start = 8;

Value erfc_of_magnitude(Value x) {
  x = smaller(magnitude(x), x.like(by_width(x, 10.2, 27.5)));
  const Value fit = polynomial((x + -4) / (x + 4), by_width<Coefficients>(x, erfc_f32, erfc_f64));
  const Value square = x * x;
  return fit / fma(x, x.like(2), x.like(1)) * exponential(DoubleWord{-square, fma(-x, x, square)});
}

/// Works in f64, whose spare digits absorb the cancellation next to the zeros.
Value lgamma_of_f32(Value narrow) {
  const Value x = cast(narrow, DType::f64);
  const Value reflects = x < 0;
  const Value positive = select(reflects, 1 - x, magnitude(x));
  // gamma(y) is gamma(y + n) / (y (y + 1) ... (y + n - 1)).
  const Value is_small = positive < stirling_start;
  Value product = positive;
  for (int k = 1; k < stirling_start; ++k) product = product * (positive + k);
  product = select(is_small, product, x.like(1));
  const Value far = select(is_small, positive + stirling_start, positive);
  const Value inverse = 1 / far;
  const Value of_far =
      fma(far + -0.5, log(far), std::log(2 * pi) / 2 - far) + inverse * polynomial(inverse * inverse, stirling);
  // gamma(x) gamma(1 - x) is pi / sin(pi x).
  const Value offset = magnitude(x - arithmetic(Prim::round, x));
  const Value sine_over_pi =
      offset * series(offset * offset * -(pi * pi), 10, [](int k) { return inverse_factorial(2 * k + 1); });
  const Value difference = of_far - log(product / select(reflects, sine_over_pi, x.like(1)));
  const Value result = cast(select(reflects, -difference, difference), DType::f32);
  return select(equal(narrow, 1) | equal(narrow, 2), 0, select(equal(magnitude(narrow), INFINITY), INFINITY, result));
}

}  // namespace

Value erf(Value x) {
  const Value z = x * x;
  if (x.dtype() == DType::f64) return select(z < 1, x * polynomial(z, erf_f64), copy_sign(1 - erfc_of_magnitude(x), x));
  const Value ratio = x * polynomial(z, erf_numerator) / polynomial(z, erf_denominator);
  return select(x > erf_limit, 1, select(x < -erf_limit, -1, ratio));
}

Value erfc(Value x) {
  const Value tail = select(equal(x, 0), 1, erfc_of_magnitude(x));
  return select(x < 0, 2 - tail, tail);
}

Value lgamma(Value x) { return x.dtype() == DType::f32 ? lgamma_of_f32(x) : libm("lgamma", {&x, 1}); }

}  // namespace fusee::kernel
