// The contestants' times are made up, so nothing here depends on a clock.
#include "measure/race.h"

#include <gtest/gtest.h>

#include <random>

#include "measure/report.h"

namespace fusee::measure {
namespace {

using End = Standing::End;

constexpr Rules rounds(int count, bool drops = false) {
  return {.seconds = 0, .fewest_rounds = count, .drops_stragglers = drops};
}

Contestant taking(double seconds, double noise = 0, unsigned seed = 1) {
  return {std::to_string(seconds), [=, chance = std::mt19937(seed)](int64_t calls) mutable {
            return static_cast<double>(calls) * seconds * (1 + noise * static_cast<double>(chance() % 1000) / 1000);
          }};
}

TEST(Statistics, TheIntervalHoldsTheTrueMedianNineteenTimesInTwenty) {
  std::mt19937 chance(0);
  for (const int count : {6, 9, 30, 200}) {
    int held = 0;
    for (int trial = 0; trial < 2000; ++trial) {
      std::vector<double> samples(count);
      for (double& sample : samples) sample = std::exponential_distribution()(chance);
      const Interval interval = median_of(samples);
      held += interval.low <= std::log(2) && std::log(2) <= interval.high ? 1 : 0;
    }
    EXPECT_GE(held, 1880) << count;
    EXPECT_LE(held, 1985) << count;
  }
}

TEST(Statistics, WhatSlowsAWholeRoundCancelsOut) {
  const Interval ratio = ratio_of(std::vector{2.0, 20.0, 6.0, 2.0}, std::vector{1.0, 10.0, 3.0, 1.0});
  EXPECT_EQ(std::tuple(ratio.low, ratio.middle, ratio.high), std::tuple(2, 2, 2));
}

TEST(Race, AWinnerMustBeAheadByMoreThanTheNoise) {
  const Outcome clear = race({taking(1.2, 0.1, 1), taking(1, 0.1, 2)}, rounds(15));
  EXPECT_TRUE(clear.is_clear);
  EXPECT_EQ(clear.fastest, 1);
  const Outcome close = race({taking(1.02, 0.5, 1), taking(1, 0.5, 2)}, rounds(15));
  EXPECT_FALSE(close.is_clear);
  EXPECT_NE(as_table({{"", close}}).find("no clear winner"), std::string::npos);
  EXPECT_FALSE(race({taking(1.005), taking(1)}, rounds(15)).is_clear);
}

TEST(Race, BatchesCallsThatAreTooShortForTheClock) {
  const Standing standing = race({taking(1e-8)}, rounds(6)).standings[0];
  EXPECT_GE(standing.calls_per_sample, 50000);
  EXPECT_DOUBLE_EQ(standing.seconds.middle, 1e-8);
}

TEST(Race, DropsThoseThatAreFarBehindOrFail) {
  int calls = 0;
  const Contestant failing{"", [&](int64_t) { return ++calls < 4 ? std::optional(0.1) : std::nullopt; }};
  const Outcome outcome = race({taking(2), taking(1), taking(1.03), failing}, rounds(12, true));
  EXPECT_EQ(outcome.fastest, 1);
  EXPECT_EQ(outcome.standings[0].end, End::dropped);
  EXPECT_EQ(outcome.standings[0].samples.size(), 3);
  EXPECT_EQ(outcome.standings[2].samples.size(), 12);
  EXPECT_EQ(outcome.standings[3].end, End::failed);
}

}  // namespace
}  // namespace fusee::measure
