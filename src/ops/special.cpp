// The error function's relatives, and what all special functions share.

#include "ops/special.h"

#include <cmath>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"

namespace fusee {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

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

}  // namespace

Tensor in_double(const Tensor& x, FunctionRef<Tensor(const Tensor&)> compute) {
  return cast(compute(cast(x, DType::f64)), floating(x.dtype()));
}

Tensor polynomial(const Tensor& x, const std::vector<double>& coefficients) {
  Tensor sum = full(x.type, coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = sum * x + coefficients[i];
  return sum;
}

Tensor series(const Tensor& x, int terms, FunctionRef<double(double)> ratio) {
  std::vector<double> coefficients{1};
  for (int k = 1; k < terms; ++k) coefficients.push_back(coefficients.back() * ratio(k));
  return polynomial(x, coefficients);
}

void define_in_double(Registry& ops, std::string_view name, Tensor (*function)(const Tensor&),
                      std::string_view parameter) {
  ops.composite(fmt::format("aten::{}(Tensor {}) -> Tensor", name, parameter),
                [function](const Tensor& x) { return in_double(x, function); });
}

void define_special(Registry& ops) {
  ops.composite("aten::erfinv(Tensor self) -> Tensor", inverse_erf);
  ops.composite("aten::special_ndtri(Tensor self) -> Tensor", normal_quantile);
  define_in_double(ops, "special_erfcx", scaled_erfc);
  define_in_double(ops, "special_log_ndtr", log_normal_distribution);
  define_gamma(ops);
  define_bessel(ops);
  define_polynomials(ops);
}

}  // namespace fusee
