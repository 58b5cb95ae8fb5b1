#pragma once

#include <span>
#include <vector>

namespace fusee::measure {

/// With fewer samples, no interval has a confidence of 95%.
inline constexpr int fewest_samples = 6;

/// A median, between the bounds that hold the true one with a confidence of 95%.
struct Interval {
  double low = 0;
  double middle = 0;
  double high = 0;
};

/// The bounds are two of the samples, so nothing is assumed of their distribution. For too few, they are the extremes.
Interval median_of(std::vector<double> samples);

/// Of the ratios within each round that both took part in. What slows a whole round cancels out.
Interval ratio_of(std::span<const double> times, std::span<const double> others);

}  // namespace fusee::measure
