// Special functions. Most come from their series in f64, whose spare digits absorb the cancellation.

#include <cmath>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"

namespace fusee {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

/// B2, B4, B6, ...
constexpr double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};
/// From here on, the series in those numbers are as exact as f64.
constexpr int gamma_shift = 10;

Tensor in_double(const Tensor& x, FunctionRef<Tensor(const Tensor&)> compute) {
  return cast(compute(cast(x, DType::f64)), floating(x.dtype()));
}

/// The lowest power comes first.
Tensor polynomial(const Tensor& x, const std::vector<double>& coefficients) {
  Tensor sum = full(x.type, coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = sum * x + coefficients[i];
  return sum;
}

/// A power series that starts with 1, and whose `k`-th coefficient is `ratio(k)` times the one before.
Tensor series(const Tensor& x, int terms, FunctionRef<double(double)> ratio) {
  std::vector<double> coefficients{1};
  for (int k = 1; k < terms; ++k) coefficients.push_back(coefficients.back() * ratio(k));
  return polynomial(x, coefficients);
}

Tensor whole_power(const Tensor& x, int exponent) {
  if (exponent == 1) return x;
  const Tensor half = whole_power(x, exponent / 2);
  return exponent % 2 == 0 ? half * half : half * half * x;
}

Tensor digamma(const Tensor& x) {
  const Tensor positive = where(less(x, 0), 1 - x, x);
  const Tensor far = positive + gamma_shift;
  std::vector<double> coefficients{0};
  for (const double number : bernoulli) coefficients.push_back(number / (2 * static_cast<double>(coefficients.size())));
  Tensor result = log(far) - 0.5 / far - polynomial(1 / (far * far), coefficients) - 1 / positive;
  for (int k = 1; k < gamma_shift; ++k) result = result - 1 / (positive + k);
  const Tensor offset = x - elementwise(Prim::round, x);
  return where(less(x, 0), where(equal(offset, 0), NAN, result - pi / libm("tan", pi * offset)), result);
}

/// The sum of `(q + k)^-s` over all `k` from 0, for a positive `q`, by Euler and Maclaurin's formula.
Tensor power_sum(const Tensor& q, int s) {
  std::vector<double> coefficients;
  double factor = s / 2.;
  for (const double number : bernoulli) {
    coefficients.push_back(number * factor);
    const double k = 2 * static_cast<double>(coefficients.size());
    factor *= (s + k - 1) * (s + k) / ((k + 1) * (k + 2));
  }
  const Tensor step = 1 / (q + gamma_shift);
  Tensor sum = whole_power(step, s - 1) * (1. / (s - 1) + step * (0.5 + step * polynomial(step * step, coefficients)));
  for (int k = gamma_shift - 1; k >= 0; --k) sum = sum + whole_power(1 / (q + k), s);
  return sum;
}

Tensor polygamma(int order, const Tensor& input) {
  require<Unsupported>(order >= 0 && order <= 100, "polygamma has no kernel for the order {}", order);
  if (order == 0) return in_double(input, &digamma);
  return in_double(input, [order](const Tensor& x) {
    const int s = order + 1;
    const double sign = s % 2 == 0 ? 1 : -1;
    // The terms left of zero are those of a mirrored sum, less the ones that lie beyond `x`.
    const Tensor below = elementwise(Prim::floor, x);
    const Tensor is_whole = order > 1 ? equal(x, below) : equal(x - below, 0);
    const Tensor fraction = where(is_whole, 0, x - below);
    const Tensor left = where(is_whole, 0, sign * (power_sum(1 - fraction, s) - power_sum(1 - x, s)));
    const Tensor is_negative = less_equal(x, 0);
    const Tensor sum = power_sum(where(is_negative, fraction, x), s) + where(is_negative, left, 0);
    // Beyond the first order, eager has no value at infinity.
    return where(equal(x, infinity), order > 1 ? NAN : 0, sign * std::tgamma(s) * sum);
  });
}

Tensor multivariate_log_gamma(const Tensor& input, int dimensions) {
  require<Unsupported>(dimensions >= 1 && dimensions <= 256, "mvlgamma has no kernel for {} dimensions", dimensions);
  return in_double(input, [dimensions](const Tensor& x) {
    Tensor sum = full(x.type, dimensions * (dimensions - 1) * std::log(pi) / 4);
    for (int i = 0; i < dimensions; ++i) sum = sum + libm("lgamma", x - i / 2.);
    return sum;
  });
}

/// The `z` at which erf is `y` and erfc is `rest`. Of the two, the smaller holds more digits.
Tensor invert_erf(const Tensor& y, const Tensor& rest) {
  // As Giles found, z / y is smooth in w = -log(1 - y²). These are Chebyshev fits with the digits of f32: of z / y in
  // w - 2.5 up to w = 5, and beyond of z / (y sqrt(w)) in 1 / sqrt(w) - 0.25.
  const std::vector<double> centre{1.50140936,      0.246640279,     -0.00417739288, -0.00125272639, 0.000218349386,
                                   -4.97241969e-06, -3.46398527e-06, 4.68131348e-07, 2.33359672e-08, -8.93192597e-09};
  const std::vector<double> tail{0.95994593, -0.198188107, 0.0806631869, 0.565938283, -0.579880841,
                                 5.82058737, 38.0218575,   75.5300067,   -920.443456, -3550.9838,
                                 10989.3969, 56359.2575,   -64001.8918,  -333629.752};
  const Tensor w = -log(rest * (1 + y));
  const Tensor root = sqrt(w);
  Tensor z = y * where(less(w, 5), polynomial(w - 2.5, centre), root * polynomial(1 / root - 0.25, tail));
  if (y.dtype() == DType::f64) {
    // One of Halley's steps triples the digits.
    const Tensor excess = where(less(y, 0.5), elementwise(Prim::erf, z) - y, rest - libm("erfc", z));
    z = z - excess / (2 * inv_sqrtpi * exp(-(z * z)) + z * excess);
  }
  return where(equal(rest, 0), infinity, z);
}

Tensor inverse_erf(const Tensor& x) {
  return widened(cast(x, floating(x.dtype())),
                 [](const Tensor& y) { return libm("copysign", invert_erf(abs(y), 1 - abs(y)), y); });
}

Tensor normal_quantile(const Tensor& x) {
  return widened(cast(x, floating(x.dtype())), [](const Tensor& p) {
    return libm("copysign", sqrt2 * invert_erf(abs(2 * p - 1), 2 * minimum(p, 1 - p)), p - 0.5);
  });
}

Tensor scaled_erfc(const Tensor& x) {
  // Soon after this, erfc underflows.
  constexpr double limit = 25;
  const Tensor tail = inv_sqrtpi / x * series(1 / (x * x), 8, [](double k) { return 0.5 - k; });
  return where(less(x, limit), exp(x * x) * libm("erfc", x), tail);
}

Tensor log_normal_distribution(const Tensor& x) {
  const Tensor z = x / sqrt2;
  return where(less(x, -1), log(scaled_erfc(-z) / 2) - z * z, libm("log1p", libm("erfc", z) / -2));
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

void define(Registry& ops, std::string_view name, Tensor (*function)(const Tensor&)) {
  ops.composite(fmt::format("aten::{}(Tensor self) -> Tensor", name),
                [function](const Tensor& x) { return in_double(x, function); });
}

}  // namespace

void define_special(Registry& ops) {
  define(ops, "digamma", digamma);
  ops.composite("aten::polygamma(int n, Tensor self) -> Tensor", polygamma);
  ops.composite("aten::mvlgamma(Tensor self, int p) -> Tensor", multivariate_log_gamma);

  ops.composite("aten::erfinv(Tensor self) -> Tensor", inverse_erf);
  ops.composite("aten::special_ndtri(Tensor self) -> Tensor", normal_quantile);
  define(ops, "special_erfcx", scaled_erfc);
  define(ops, "special_log_ndtr", log_normal_distribution);

  for (const char* name : {"i0", "special_modified_bessel_i0"}) define(ops, name, bessel_i<0, false>);
  for (const char* name : {"special_i1", "special_modified_bessel_i1"}) define(ops, name, bessel_i<1, false>);
  define(ops, "special_i0e", bessel_i<0, true>);
  define(ops, "special_i1e", bessel_i<1, true>);
}

}  // namespace fusee
