#include "ops/numbers/scaling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <random>

#include "dispatch/trace.h"

namespace fusee {
namespace {

/// Compares with the floats themselves, at small sizes and at round ones of each magnitude, where products are whole.
void expect_exact(double factor, bool divides) {
  Graph graph;
  const TraceScope trace(graph);
  const ScaledSize value{graph.add_size(0, 23), factor, divides};
  const auto by = [&](Rounding rounding) { return rounded(value, rounding).value_or(-1); };
  const Sym down = by(Rounding::down);
  const Sym up = by(Rounding::up);
  const Sym nearest = by(Rounding::nearest_even);
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): the test repeats.
  for (int64_t i = 0; i < 600; ++i) {
    const int64_t round_number = std::llround(factor * 100) * 50;
    const std::array size{i < 300 ? i
                                  : static_cast<int64_t>(random() % (1U << i % 20)) * (divides ? round_number : 50)};
    if (std::ranges::any_of(graph.guards, [&](const Guard& guard) { return guard.value.evaluate(size) < 0; })) {
      ASSERT_GT(size[0], 1 << 22) << factor;
      continue;
    }
    const double exact = divides ? static_cast<double>(size[0]) / factor : static_cast<double>(size[0]) * factor;
    ASSERT_EQ(down.evaluate(size), std::floor(exact)) << size[0] << " by " << factor;
    ASSERT_EQ(up.evaluate(size), std::ceil(exact)) << size[0] << " by " << factor;
    ASSERT_EQ(nearest.evaluate(size), std::nearbyint(exact)) << size[0] << " by " << factor;
  }
}

TEST(Scaling, RoundsAsFloatsDo) {
  for (const bool divides : {false, true}) {
    for (int hundredths = 1; hundredths < 300; ++hundredths) expect_exact(hundredths / 100.0, divides);
    for (const double factor : {std::numbers::sqrt2, 1 / 3.0, 224 / 317.0, 0.1 * 3, 1e-4})
      expect_exact(factor, divides);
  }
}

}  // namespace
}  // namespace fusee
