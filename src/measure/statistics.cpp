#include "measure/statistics.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace fusee::measure {
namespace {

/// How many samples may lie outside each bound. The number below the true median is that of heads in so many tosses.
size_t samples_outside(size_t count) {
  constexpr double risk = 0.025;
  double log_chance = -static_cast<double>(count) * std::numbers::ln2;
  double at_most = std::exp(log_chance);
  for (size_t heads = 1; heads < count; ++heads) {
    log_chance += std::log(static_cast<double>(count - heads + 1) / static_cast<double>(heads));
    at_most += std::exp(log_chance);
    if (at_most > risk) return heads - 1;
  }
  return 0;
}

}  // namespace

Interval median_of(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  const size_t last = samples.size() - 1;
  const size_t outside = samples_outside(samples.size());
  return {samples[outside], (samples[last / 2] + samples[(last + 1) / 2]) / 2, samples[last - outside]};
}

Interval ratio_of(std::span<const double> times, std::span<const double> others) {
  std::vector<double> ratios;
  for (size_t round = 0; round < std::min(times.size(), others.size()); ++round)
    ratios.push_back(times[round] / others[round]);
  return median_of(std::move(ratios));
}

}  // namespace fusee::measure
