// The elementary functions of a complex number. Roots, tangents and inverse functions follow Kahan's "Branch Cuts for
// Complex Elementary Functions", so that the sign of a zero picks the side of a cut.

#include <algorithm>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/complex/parts.h"

namespace fusee {
namespace {

using std::numbers::ln10;
using std::numbers::ln2;

Parts times(const Parts& z, double factor) { return {z.re * factor, z.im * factor}; }
Parts times_i(const Parts& z) { return {-z.im, z.re}; }
Parts over_i(const Parts& z) { return {z.im, -z.re}; }
Parts negated(const Parts& z) { return {-z.re, -z.im}; }

/// `size * factor`, which is 0 for a factor of 0 even if the size has overflowed.
Tensor scaled_by(const Tensor& size, const Tensor& factor) { return where(equal(factor, 0), factor, size * factor); }

Parts exponential(const Parts& z) {
  const Tensor size = exp(z.re);
  return {size * libm("cos", z.im), scaled_by(size, libm("sin", z.im))};
}

Parts exponential_less_one(const Parts& z) {
  const Tensor half_sine = libm("sin", z.im / 2);
  return {libm("expm1", z.re) * libm("cos", z.im) - 2 * half_sine * half_sine, exp(z.re) * libm("sin", z.im)};
}

Parts logarithm(const Parts& z) { return {log(magnitude(z)), phase(z)}; }

Parts logarithm_of_one_plus(const Parts& z) {
  const Parts far = logarithm({z.re + 1, z.im});
  const Tensor near = libm("log1p", z.re * (z.re + 2) + z.im * z.im) / 2;
  return {where(less(abs(z.re) + abs(z.im), 0.5), near, far.re), far.im};
}

Parts square_root(const Parts& z) {
  const Tensor is_infinite = equal(abs(z.im), infinity);
  const Tensor large = where(is_infinite, infinity, sqrt(abs(z.re) / 2 + magnitude(times(z, 0.5))));
  const Tensor small = where(is_infinite | equal(large, 0), large, abs(z.im) / (2 * large));
  const Tensor is_left = less(z.re, 0);
  return {where(is_left, small, large), libm("copysign", where(is_left, large, small), z.im)};
}

Parts hyperbolic_sine(const Parts& z) {
  return {libm("sinh", z.re) * libm("cos", z.im), scaled_by(libm("cosh", z.re), libm("sin", z.im))};
}

Parts hyperbolic_cosine(const Parts& z) {
  return {libm("cosh", z.re) * libm("cos", z.im), scaled_by(libm("sinh", z.re), libm("sin", z.im))};
}

Parts hyperbolic_tangent(const Parts& z) {
  // Beyond this the result is 1 or -1 to the last bit, and the squares would overflow.
  const double limit = z.re.dtype() == DType::f32 ? 20 : 150;
  const Tensor sine = libm("sinh", minimum(maximum(z.re, -limit), limit));
  const Tensor tangent = libm("tan", z.im);
  const Tensor secant_squared = 1 + tangent * tangent;
  const Tensor divisor = 1 + secant_squared * sine * sine;
  return {secant_squared * sqrt(1 + sine * sine) * sine / divisor, tangent / divisor};
}

Parts arc_sine(const Parts& z) {
  const Parts a = square_root({1 - z.re, -z.im});
  const Parts b = square_root({1 + z.re, z.im});
  return {libm("atan2", z.re, a.re * b.re - a.im * b.im), libm("asinh", a.re * b.im - a.im * b.re)};
}

Parts arc_cosine(const Parts& z) {
  const Parts a = square_root({1 - z.re, -z.im});
  const Parts b = square_root({1 + z.re, z.im});
  return {2 * libm("atan2", a.re, b.re), libm("asinh", b.re * a.im - b.im * a.re)};
}

Parts area_cosine(const Parts& z) {
  const Parts a = square_root({z.re - 1, z.im});
  const Parts b = square_root({z.re + 1, z.im});
  return {libm("asinh", a.re * b.re + a.im * b.im), 2 * libm("atan2", a.im, b.re)};
}

Parts area_tangent(const Parts& z) { return times(logarithm_of_one_plus(z) - logarithm_of_one_plus(negated(z)), 0.5); }

struct NamedFunction {
  std::string_view name;
  Parts (*compute)(const Parts&);
};

constexpr NamedFunction functions[] = {
    {"sqrt", square_root},
    {"exp", exponential},
    {"exp2", [](const Parts& z) { return exponential(times(z, ln2)); }},
    {"expm1", exponential_less_one},
    {"log", logarithm},
    {"log2", [](const Parts& z) { return times(logarithm(z), 1 / ln2); }},
    {"log10", [](const Parts& z) { return times(logarithm(z), 1 / ln10); }},
    {"log1p", logarithm_of_one_plus},
    {"sinh", hyperbolic_sine},
    {"cosh", hyperbolic_cosine},
    {"tanh", hyperbolic_tangent},
    {"sin", [](const Parts& z) { return over_i(hyperbolic_sine(times_i(z))); }},
    {"cos", [](const Parts& z) { return hyperbolic_cosine(times_i(z)); }},
    {"tan", [](const Parts& z) { return over_i(hyperbolic_tangent(times_i(z))); }},
    {"asin", arc_sine},
    {"acos", arc_cosine},
    {"atan", [](const Parts& z) { return over_i(area_tangent(times_i(z))); }},
    {"asinh", [](const Parts& z) { return times_i(arc_sine(over_i(z))); }},
    {"acosh", area_cosine},
    {"atanh", area_tangent},
};

}  // namespace

Parts complex_function(std::string_view name, const Parts& z) {
  const auto* found = std::ranges::find(functions, name, &NamedFunction::name);
  require<Unsupported>(found != std::end(functions), "there is no {} of complex numbers", name);
  return found->compute(z);
}

Parts complex_power(const Parts& base, const Parts& exponent) {
  const Parts power = exponential(exponent * logarithm(base));
  const Tensor vanishes = equal(base.re, 0) & equal(base.im, 0) & less(0, exponent.re);
  return {where(vanishes, 0, power.re), where(vanishes, 0, power.im)};
}

}  // namespace fusee
