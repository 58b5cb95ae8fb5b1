// Bessel functions.

#include <cmath>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/special.h"

namespace fusee {
namespace {

using std::numbers::pi;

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
  for (const char* name : {"i0", "special_modified_bessel_i0"}) define_in_double(ops, name, bessel_i<0, false>);
  for (const char* name : {"special_i1", "special_modified_bessel_i1"}) define_in_double(ops, name, bessel_i<1, false>);
  define_in_double(ops, "special_i0e", bessel_i<0, true>);
  define_in_double(ops, "special_i1e", bessel_i<1, true>);
}

}  // namespace fusee
