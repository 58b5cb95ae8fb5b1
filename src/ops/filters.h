#pragma once

#include "ops/arithmetic.h"

namespace fusee {

/// The weight of a sample at `distance` under Keys' cubic filter. `slope` is the filter's at a distance of 1.
inline Tensor cubic_weight(const Tensor& distance, double slope) {
  const Tensor t = abs(distance);
  const Tensor near = (t * (slope + 2) - (slope + 3)) * t * t + 1;
  const Tensor far = (t - 1) * (t - 2) * (t - 2) * slope;
  return where(less(t, 1), near, where(less_equal(2, t), 0, far));
}

/// PyTorch's, except with antialiasing.
inline constexpr double usual_cubic_slope = -0.75;

}  // namespace fusee
