// The gamma function's relatives.

#include <array>
#include <cmath>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"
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

/// `power_sum` for exponents that are a tensor.
Tensor power_sum(const Tensor& q, const Tensor& s) {
  const Tensor far = q + gamma_shift;
  const Tensor step = 1 / far;
  Tensor factor = 0.5 * s * step;
  Tensor tail = far / (s - 1) + 0.5;
  double k = 0;
  for (const double number : bernoulli) {
    tail = tail + number * factor;
    k += 2;
    factor = factor * (s + (k - 1)) * step * (s + k) * step * (1 / ((k + 1) * (k + 2)));
  }
  const Tensor scale = libm("pow", far, -s);
  const Tensor terms = libm("pow", q + placed_at(cast(iota(gamma_shift), DType::f64), 0, q.rank() + 1), -s);
  // For a huge `s` the tail's series overflows, but its scale is 0.
  return squeeze(reduce(terms, {0}, "sum"), {0}) + where(equal(scale, 0), 0, scale * tail);
}

/// Hurwitz's zeta function. For a negative `q` it mirrors the terms left of zero, as `polygamma` does.
Tensor zeta(const Tensor& s, const Tensor& q) {
  const Tensor fraction = q - elementwise(Prim::floor, q);
  const Tensor is_negative = less_equal(q, 0);
  const Tensors starts{where(is_negative, fraction, q), 1 - fraction, 1 + abs(q)};
  Tensors rows;
  for (const Tensor& start : starts) rows.push_back(unsqueeze(start, 0));
  const Tensor sums = power_sum(concat(std::move(rows), 0), s);
  const auto sum = [&](int which) { return squeeze(slice(sums, 0, which, 1), {0}); };
  const Tensor parity = where(equal(s, infinity), 0, elementwise(Prim::rem, s, 2));
  const Tensor sign = where(equal(parity, 0) | equal(parity, 1), 1 - 2 * parity, NAN);
  const Tensor is_pole = equal(s, 1) | (is_negative & equal(q, elementwise(Prim::floor, q)));
  // Eager has no value where an infinite operand makes all terms 0.
  const Tensor is_undefined = equal(q, infinity) | (equal(s, infinity) & less(1, q));
  const Tensor result = where(is_undefined, NAN, sum(0) + where(is_negative, sign * (sum(1) - sum(2)), 0));
  return where(less(s, 1), NAN, where(is_pole, infinity, result));
}

/// exp(u) - 1 - u, without cancellation.
Tensor exp_beyond_linear(const Tensor& u) {
  return where(less(abs(u), 1e-3), u * u * polynomial(u, {1. / 2, 1. / 6, 1. / 24, 1. / 120}), libm("expm1", u) - u);
}

/// The logarithm of x^a exp(-x) / gamma(a). For a large `a` its terms would cancel, which Stirling's series avoids.
Tensor log_gamma_density(const Tensor& a, const Tensor& x) {
  std::vector<double> coefficients;
  for (const double number : bernoulli) {
    const double k = 2 * static_cast<double>(coefficients.size() + 1);
    coefficients.push_back(number / (k * (k - 1)));
  }
  const Tensor log_ratio = where(less(2 * x, a), log(x / a), libm("log1p", (x - a) / a));
  const Tensor stirling =
      0.5 * log(a / (2 * pi)) - a * exp_beyond_linear(log_ratio) - polynomial(1 / (a * a), coefficients) / a;
  return where(less(a, gamma_shift), a * log(x) - x - libm("lgamma", a), stirling);
}

/// The nodes and the weights of Gauss and Legendre's rule on [0, 1], each as a vector.
Tensors quadrature_rule() {
  constexpr int count = 24;
  std::array<std::array<double, count>, 2> rule{};
  for (int i = 0; i < count; ++i) {
    double root = std::cos(pi * (i + 0.75) / (count + 0.5));
    double slope = 0;
    for (int round = 0; round < 6; ++round) {
      double value = root;
      double before = 1;
      for (int k = 1; k < count; ++k)
        before = std::exchange(value, ((2 * k + 1) * root * value - k * before) / (k + 1));
      slope = count * (root * value - before) / (root * root - 1);
      root -= value / slope;
    }
    rule[0][i] = (1 + root) / 2;
    rule[1][i] = 1 / ((1 - root * root) * slope * slope);
  }
  Tensors vectors;
  for (const auto& numbers : rule)
    vectors.push_back(call_primitive(
        Prim::constant, {},
        {DType::f64, Shape{count}, std::string(reinterpret_cast<const char*>(numbers.data()), sizeof(numbers))}));
  return vectors;
}

/// The integral of t^(a - 1) exp(-t) from `x` to the end that lies away from `a`, over x^a exp(-x). With
/// t = x exp(u), the integrand is exp(-|x - a| |u| - x (exp(u) - 1 - u)), and is integrated up to where it is 1e-14.
Tensor gamma_tail(const Tensor& a, const Tensor& x) {
  constexpr double depth = 32;
  const Tensor gap = x - a;
  const auto exponent = [&](const Tensor& u) { return gap * u + x * exp_beyond_linear(u); };
  // From the root of the quadratic approximation, one of Newton's steps comes near enough.
  Tensor end = libm("copysign", 2 * depth / (abs(gap) + libm("hypot", gap, sqrt(2 * depth * x))), gap);
  end = end - (exponent(end) - depth) / (gap + x * libm("expm1", end));
  const Tensors rule = quadrature_rule();
  const Tensor terms = placed_at(rule[1], 0, x.rank() + 1) * exp(-exponent(placed_at(rule[0], 0, x.rank() + 1) * end));
  return abs(end) * squeeze(reduce(terms, {0}, "sum"), {0});
}

/// The regularised incomplete gamma function P, or Q = 1 - P if `is_upper`.
template <bool is_upper>
Tensor incomplete_gamma(const Tensor& a, const Tensor& x) {
  constexpr double limit = 4;
  constexpr int terms = 31;
  Tensor sum = full(x.type, 1);
  for (int k = terms; k > 0; --k) sum = 1 + sum * (x / (a + k));
  const Tensor is_near = less(x, limit);
  const Tensor has_lower = is_near | less(x, a);
  const Tensor scale = exp(log_gamma_density(a, x));
  // At the ends of the domain, and where the density underflows, P is 0 or 1.
  const Tensor is_zero = equal(x, 0) | equal(a, infinity) | (equal(scale, 0) & less(x, a));
  const Tensor is_one = equal(a, 0) | equal(x, infinity) | (equal(scale, 0) & less(a, x));
  const Tensor part = minimum(scale * where(is_near, sum / a, gamma_tail(a, x)), 1);
  const Tensor result = is_upper ? where(has_lower, 1 - part, part) : where(has_lower, part, 1 - part);
  const Tensor is_undefined = less(a, 0) | less(x, 0) | (is_zero & is_one) | (equal(a, 0) & is_nan(x));
  return where(is_undefined, NAN, where(is_zero | is_one, cast(is_upper ? is_zero : is_one, DType::f64), result));
}

template <Tensor (*function)(const Tensor&, const Tensor&)>
Tensor of_two_doubles(const Operand& a, const Operand& b) {
  const DType dtype = floating(result_type({a, b}));
  const Tensors operands = promoted({a, b}, dtype);
  return cast(function(cast(operands[0], DType::f64), cast(operands[1], DType::f64)), dtype);
}

}  // namespace

void define_gamma(Registry& ops) {
  define_in_double(ops, "digamma", digamma);
  ops.composite("aten::polygamma(int n, Tensor self) -> Tensor", polygamma);
  ops.composite("aten::mvlgamma(Tensor self, int p) -> Tensor", multivariate_log_gamma);
  for (const char* form : {"(Tensor self, Tensor other)", ".self_scalar(Scalar self, Tensor other)",
                           ".other_scalar(Tensor self, Scalar other)"})
    ops.composite(fmt::format("aten::special_zeta{} -> Tensor", form), of_two_doubles<zeta>);
  ops.composite("aten::igamma(Tensor self, Tensor other) -> Tensor", of_two_doubles<incomplete_gamma<false>>);
  ops.composite("aten::igammac(Tensor self, Tensor other) -> Tensor", of_two_doubles<incomplete_gamma<true>>);
}

}  // namespace fusee
