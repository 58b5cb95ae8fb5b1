// Bessel functions and Airy's. Near zero each is its power series. Further out it is a decay or an oscillation, times a
// smooth function of 1 / x, which is interpolated while tracing. The formulas are those of the DLMF, chapters 9 and 10.

#include <array>
#include <cmath>
#include <complex>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/special.h"

namespace fusee {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;

/// Enough for f64, up to an argument of 4.
constexpr int series_terms = 18;

/// Hankel's factor K(z) exp(z) sqrt(2 z / pi), as the mean of (1 + t / 2z)^(order - 1/2) over a gamma distribution.
std::complex<double> hankel_factor(double order, std::complex<double> inverse_z) {
  std::complex<double> sum = 0;
  double total = 0;
  // The trapezoid rule, after a double exponential substitution.
  for (int step = -72; step <= 64; ++step) {
    const double u = step / 16.;
    const double t = std::exp(u - std::exp(-u));
    const double weight = (1 + std::exp(-u)) * std::pow(t, order + 0.5) * std::exp(-t);
    sum += weight * std::pow(1. + t / 2 * inverse_z, order - 0.5);
    total += weight;
  }
  return sum / total;
}

/// `function(1 / x)` for `x` from `limit` on: its Chebyshev interpolant, summed by Clenshaw's recurrence.
Tensor interpolated(const Tensor& x, double limit, FunctionRef<double(double)> function) {
  constexpr int nodes = 40;
  constexpr double negligible = 2e-15;
  std::array<double, nodes> coefficients{};
  for (int node = 0; node < nodes; ++node) {
    const double angle = pi * (node + 0.5) / nodes;
    const double value = function((1 + std::cos(angle)) / (2 * limit));
    for (int k = 0; k < nodes; ++k) coefficients[k] += value * std::cos(k * angle) * 2 / nodes;
  }
  int last = 1;
  while (last + 2 < nodes && std::abs(coefficients[last + 1]) + std::abs(coefficients[last + 2]) > negligible) ++last;
  const Tensor twice = 4 * limit / x - 2;
  Tensor sum = full(x.type, coefficients[last]);
  Tensor before = full(x.type, 0);
  for (int k = last - 1; k > 0; --k) before = std::exchange(sum, twice * sum + (coefficients[k] - before));
  return twice * sum * 0.5 + (coefficients[0] / 2 - before);
}

Tensor decay_factor(double order, const Tensor& x, double limit) {
  return interpolated(x, limit, [order](double inverse) { return hankel_factor(order, inverse).real(); });
}

/// The real part of exp(i (x - phase)) times Hankel's factor at -ix.
Tensor oscillation(double order, const Tensor& x, double limit, double phase) {
  const auto factor = [order](double inverse) { return hankel_factor(order, {0, inverse}); };
  return interpolated(x, limit, [&](double inverse) { return factor(inverse).real(); }) * libm("cos", x - phase) -
         interpolated(x, limit, [&](double inverse) { return factor(inverse).imag(); }) * libm("sin", x - phase);
}

/// What the series of Y and K have in common. `sign` is -1 for Y, and 1 for K.
Tensor logarithmic_series(int order, const Tensor& x, double sign) {
  std::vector<double> plain{1};
  double digammas = order - 2 * std::numbers::egamma;
  std::vector<double> weighted{digammas / 2};
  for (int k = 1; k < series_terms; ++k) {
    plain.push_back(plain.back() * sign / (4. * k * (k + order)));
    digammas += 1. / k + 1. / (k + order);
    weighted.push_back(plain.back() * digammas / 2);
  }
  return power(x / 2, order) * ((log(x) - std::numbers::ln2) * polynomial(x * x, plain) - polynomial(x * x, weighted));
}

template <int order>
Tensor bessel_j(const Tensor& x) {
  constexpr double limit = 4;
  const Tensor size = abs(x);
  const Tensor near =
      power(size / 2, order) * series(x * x, series_terms, [](double k) { return -0.25 / (k * (k + order)); });
  const Tensor far = sqrt(2 / pi / size) * oscillation(order, size, limit, (2 * order + 1) * pi / 4);
  const Tensor result = where(less(size, limit), near, far);
  return order == 0 ? result : where(less(x, 0), -result, result);
}

template <int order>
Tensor bessel_y(const Tensor& x) {
  constexpr double limit = 4;
  const Tensor near = 2 / pi * (logarithmic_series(order, x, -1) - order / x);
  const Tensor far = sqrt(2 / pi / x) * oscillation(order, x, limit, (2 * order + 3) * pi / 4);
  return where(equal(x, 0), -infinity, where(less(x, limit), near, far));
}

/// The modified Bessel function of the second kind. `is_scaled` multiplies it by `exp(x)`.
template <int order, bool is_scaled>
Tensor bessel_k(const Tensor& x) {
  constexpr double limit = 2;
  const Tensor near = (2 * order - 1) * logarithmic_series(order, x, 1) + order / x;
  const Tensor far = sqrt(pi / 2 / x) * decay_factor(order, x, limit);
  return where(equal(x, 0), infinity,
               is_scaled ? where(less(x, limit), near * exp(x), far) : where(less(x, limit), near, far * exp(-x)));
}

Tensor spherical_bessel_j0(const Tensor& x) {
  return where(equal(x, 0), 1, where(equal(abs(x), infinity), 0, libm("sin", x) / x));
}

Tensor airy_ai(const Tensor& x) {
  constexpr double limit = 3;
  constexpr double third = 1. / 3;
  const Tensor cube = x * x * x;
  const Tensor even = series(cube, series_terms, [](double k) { return 1 / (3 * k * (3 * k - 1)); });
  const Tensor odd = x * series(cube, series_terms, [](double k) { return 1 / (3 * k * (3 * k + 1)); });
  const Tensor near =
      even * (std::pow(3, -2 * third) / std::tgamma(2 * third)) - odd * (std::pow(3, -third) / std::tgamma(third));
  const Tensor root = sqrt(abs(x));
  const Tensor z = 2 * third * abs(x) * root;
  const Tensor far =
      where(less(x, 0), oscillation(third, z, limit, pi / 4), 0.5 * exp(-z) * decay_factor(third, z, limit));
  // Eager has no value at either infinity.
  return where(less(z, limit), near, where(equal(x, infinity), NAN, inv_sqrtpi * far / sqrt(root)));
}

/// The modified Bessel function of the first kind, of order 0 or 1. `is_scaled` divides it by `exp(|x|)`.
template <int order, bool is_scaled>
Tensor bessel_i(const Tensor& x) {
  // Here the asymptotic series' smallest term reaches f64's precision.
  constexpr double limit = 20;
  const Tensor size = abs(x);
  const Tensor is_near = less(size, limit);
  const Tensor near = power(size / 2, order) * series(x * x, 36, [](double k) { return 0.25 / (k * (k + order)); });
  const Tensor far = rsqrt(2 * pi * size) *
                     series(1 / size, 24, [](double k) { return ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k); });
  const Tensor result = is_scaled ? where(is_near, near * exp(-size), far) : where(is_near, near, far * exp(size));
  return order == 0 ? result : where(less(x, 0), -result, result);
}

}  // namespace

void define_bessel(Registry& ops) {
  define_in_double(ops, "special_bessel_j0", bessel_j<0>);
  define_in_double(ops, "special_bessel_j1", bessel_j<1>);
  define_in_double(ops, "special_bessel_y0", bessel_y<0>);
  define_in_double(ops, "special_bessel_y1", bessel_y<1>);
  define_in_double(ops, "special_modified_bessel_k0", bessel_k<0, false>);
  define_in_double(ops, "special_modified_bessel_k1", bessel_k<1, false>);
  define_in_double(ops, "special_scaled_modified_bessel_k0", bessel_k<0, true>, "x");
  define_in_double(ops, "special_scaled_modified_bessel_k1", bessel_k<1, true>, "x");
  define_in_double(ops, "special_spherical_bessel_j0", spherical_bessel_j0, "x");
  define_in_double(ops, "special_airy_ai", airy_ai, "x");
  for (const char* name : {"i0", "special_modified_bessel_i0"}) define_in_double(ops, name, bessel_i<0, false>);
  for (const char* name : {"special_i1", "special_modified_bessel_i1"}) define_in_double(ops, name, bessel_i<1, false>);
  define_in_double(ops, "special_i0e", bessel_i<0, true>);
  define_in_double(ops, "special_i1e", bessel_i<1, true>);
}

}  // namespace fusee
