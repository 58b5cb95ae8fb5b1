#include "compile/agreement.h"

#include <algorithm>

#include "core/error.h"
#include "core/join.h"
#include "core/log.h"

namespace fusee {
namespace {

/// The cost model is rough, so a strategy has to promise this much more than a simpler one.
constexpr double least_gain = 0.02;

[[noreturn]] void fail_for_difference(const std::vector<Offers>& ranks) {
  const auto& first = ranks.at(0).at(0);
  const auto rank = std::ranges::find_if(ranks, [&](const Offers& own) { return own.at(0) != first; }) - ranks.begin();
  const std::vector<std::string>& theirs = ranks.at(rank).at(0).second;
  size_t place = std::ranges::mismatch(first.second, theirs).in2 - theirs.begin();
  if (first.second == theirs) place = 0;
  const auto line_of = [&](const auto& lines) { return place < lines.size() ? lines[place] : "missing"; };
  fail(
      "fusee: the ranks compiled different programs. Collective {} is {} on rank 0, but {} on rank {}. Give all ranks "
      "the same model, options and sizes.",
      place + 1, line_of(first.second), line_of(theirs), rank);
}

}  // namespace

std::vector<std::string> common_strategies(const std::vector<Offers>& ranks) {
  std::vector<std::string> names;
  for (const auto& offer : ranks.at(0))
    if (std::ranges::all_of(ranks, [&](const Offers& own) { return std::ranges::count(own, offer) > 0; }))
      names.push_back(offer.first);
  if (names.empty()) fail_for_difference(ranks);
  return names;
}

std::string quickest_strategy(const std::vector<std::string>& names, const std::vector<std::vector<double>>& ranks) {
  std::vector<double> slowest(names.size());
  for (const std::vector<double>& own : ranks)
    for (size_t i = 0; i < names.size(); ++i) slowest[i] = std::max(slowest[i], own.at(i));
  const double enough = (1 + least_gain) * std::ranges::min(slowest);
  const auto best = std::ranges::find_if(slowest, [&](double seconds) { return seconds <= enough; }) - slowest.begin();
  log_line(fmt::format("chose the strategy '{}'; the predicted seconds of {} are {}", names.at(best), join(names),
                       join(slowest, [](double seconds) { return fmt::format("{:.3g}", seconds); })));
  return names[best];
}

}  // namespace fusee
