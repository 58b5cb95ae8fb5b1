// The gamma function's relatives.

#include <cmath>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/promotion.h"
#include "ops/special.h"

namespace fusee {
namespace {

using std::numbers::pi;

/// B2, B4, B6, ...
constexpr double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};
/// From here on, the series in those numbers are as exact as f64.
constexpr int gamma_shift = 10;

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

}  // namespace

void define_gamma(Registry& ops) {
  define_in_double(ops, "digamma", digamma);
  ops.composite("aten::polygamma(int n, Tensor self) -> Tensor", polygamma);
  ops.composite("aten::mvlgamma(Tensor self, int p) -> Tensor", multivariate_log_gamma);
}

}  // namespace fusee
