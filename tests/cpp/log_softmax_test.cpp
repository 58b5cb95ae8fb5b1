#include "generate/log_softmax.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace fusee::generate {
namespace {

TEST(LogSoftmax, AgreesWithDoubles) {
  std::seed_seq seed{1};
  std::mt19937 random(seed);
  for (const size_t count : {2, 63, 64, 1000, 150001})
    for (const float spread : {0.01F, 3.0F, 200.0F}) {
      std::vector<float> logits(count);
      for (float& logit : logits) logit = std::uniform_real_distribution(-spread, spread)(random);
      logits[0] = -INFINITY;
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      std::vector<float> got = logits;
      log_softmax(got);
      EXPECT_EQ(got[0], -INFINITY);
      for (size_t token = 1; token < count; ++token)
        ASSERT_NEAR(got[token], logits[token] - std::log(total), 2e-6 * (1 + std::abs(got[token])));
    }
}

}  // namespace
}  // namespace fusee::generate
