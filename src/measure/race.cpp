#include "measure/race.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/log.h"

namespace fusee::measure {
namespace {

using End = Standing::End;

/// Where code and data happen to lie makes about this much difference between two copies of one function.
constexpr double least_clear_ratio = 1.01;
/// One that is so much slower in each of so many rounds will not come back.
constexpr double hopeless_ratio = 1.06;
constexpr size_t rounds_to_be_hopeless = 3;
constexpr double most_calls = 1 << 24;
constexpr double finest_tick = 1e-9;

void warm_up(const Contestant& contestant, const Rules& rules, Standing& standing) {
  // The first call may compile, and so tells nothing.
  std::optional<double> seconds = contestant.time(1);
  for (double spent = 0; seconds && (seconds = contestant.time(standing.calls_per_sample));) {
    const auto calls = static_cast<double>(standing.calls_per_sample);
    const double growth = rules.sample_seconds / std::max(*seconds, finest_tick);
    spent += std::max(*seconds, rules.sample_seconds / 2);
    if (growth > 2 && calls < most_calls) {
      standing.calls_per_sample = std::llround(std::min(calls * std::min(growth, 100.0), most_calls));
    } else if (spent >= rules.warm_up_seconds) {
      return;
    }
  }
  standing.end = End::failed;
}

void take_sample(const Contestant& contestant, Standing& standing) {
  if (const std::optional<double> seconds = contestant.time(standing.calls_per_sample)) {
    standing.samples.push_back(std::max(*seconds, finest_tick) / static_cast<double>(standing.calls_per_sample));
  } else {
    standing.end = End::failed;
  }
}

void judge(Outcome& outcome) {
  std::vector<Standing>& standings = outcome.standings;
  outcome.fastest.reset();
  for (size_t i = 0; i < standings.size(); ++i) {
    standings[i].seconds = median_of(standings[i].samples);
    if (standings[i].end != End::finished) continue;
    if (!outcome.fastest || ratio_of(standings[i].samples, standings[*outcome.fastest].samples).middle < 1)
      outcome.fastest = i;
  }
  if (!outcome.fastest) return;
  const Standing& fastest = standings[*outcome.fastest];
  int rivals = 0;
  int beaten = 0;
  for (Standing& standing : standings) {
    standing.over_fastest = ratio_of(standing.samples, fastest.samples);
    if (&standing == &fastest || standing.end == End::failed) continue;
    ++rivals;
    beaten += standing.samples.size() >= fewest_samples && standing.over_fastest.low > least_clear_ratio ? 1 : 0;
  }
  outcome.is_clear = rivals > 0 && beaten == rivals;
}

void drop_stragglers(Outcome& outcome) {
  judge(outcome);
  for (Standing& standing : outcome.standings)
    if (standing.end == End::finished && standing.samples.size() >= rounds_to_be_hopeless &&
        standing.over_fastest.low > hopeless_ratio)
      standing.end = End::dropped;
}

}  // namespace

Outcome race(const std::vector<Contestant>& contestants, const Rules& rules) {
  Outcome outcome;
  for (const Contestant& contestant : contestants)
    warm_up(contestant, rules, outcome.standings.emplace_back(Standing{.name = contestant.name}));

  std::vector<size_t> order(contestants.size());
  std::iota(order.begin(), order.end(), 0);
  std::minstd_rand chance;
  Stopwatch watch;
  double spent = 0;
  for (int round = 0; round < rules.most_rounds && (round < rules.fewest_rounds || spent < rules.seconds); ++round) {
    std::erase_if(order, [&](size_t i) { return outcome.standings[i].end != End::finished; });
    if (order.size() < (rules.drops_stragglers && round > 0 ? 2 : 1)) break;
    std::ranges::shuffle(order, chance);
    for (const size_t i : order) take_sample(contestants[i], outcome.standings[i]);
    if (rules.drops_stragglers) drop_stragglers(outcome);
    spent += watch.lap();
  }
  judge(outcome);
  return outcome;
}

}  // namespace fusee::measure
