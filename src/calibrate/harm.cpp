#include "calibrate/harm.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <queue>

namespace fusee {
namespace {

/// An exact layer takes about four times as long, so this share of the work costs up to 25% more time.
constexpr double most_share_of_work = 1.0 / 12;
/// A layer that alone causes an error of 5% stays exact whatever that costs.
constexpr double grave_harm = 0.05 * 0.05;

double sum_of(const std::vector<double>& numbers) { return std::accumulate(numbers.begin(), numbers.end(), 0.0); }

}  // namespace

double harm_between(const Results& exact, const Results& rounded) {
  double worst = 0;
  for (size_t result = 0; result < exact.size(); ++result) {
    double squares = 0;
    double errors = 0;
    for (size_t i = 0; i < exact[result].size(); ++i) {
      const double value = exact[result][i];
      if (!std::isfinite(value)) continue;
      const double error = std::isfinite(rounded[result][i]) ? rounded[result][i] - value : value;
      squares += value * value;
      errors += error * error;
    }
    if (squares > 0) worst = std::max(worst, errors / squares);
  }
  return worst;
}

std::vector<double> bisect_harm(size_t layers, int most_trials, double least_harm,
                                FunctionRef<double(size_t, size_t)> trial) {
  std::vector<double> harms(layers);
  std::priority_queue<std::tuple<double, size_t, size_t>> ranges;
  const auto measure = [&](size_t first, size_t end) {
    const double harm = trial(first, end);
    std::ranges::fill(std::span(harms).subspan(first, end - first), harm / static_cast<double>(end - first));
    if (end - first > 1 && harm > least_harm) ranges.emplace(harm, first, end);
  };
  measure(0, layers);
  for (int trials = 1; trials + 2 <= most_trials && !ranges.empty(); trials += 2) {
    const auto [harm, first, end] = ranges.top();
    ranges.pop();
    measure(first, std::midpoint(first, end));
    measure(std::midpoint(first, end), end);
  }
  return harms;
}

std::vector<size_t> worst_layers(const std::vector<double>& harms, const std::vector<double>& work) {
  std::vector<size_t> order(harms.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t layer) { return harms[layer]; });
  const double total = sum_of(harms);
  double remaining = total;
  double affordable = most_share_of_work * sum_of(work);
  std::vector<size_t> worst;
  for (const size_t layer : order) {
    const double harm = harms[layer];
    // Where all layers harm alike, there are no worst ones.
    const bool stands_out =
        harm >= least_share_of_harm * total && harm * static_cast<double>(harms.size()) > 1.5 * total;
    if (remaining <= tolerable_harm || !stands_out) break;
    if (work[layer] > affordable && harm < grave_harm) continue;
    worst.push_back(layer);
    remaining -= harm;
    affordable -= work[layer];
  }
  return worst;
}

}  // namespace fusee
