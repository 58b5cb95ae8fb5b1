// Beam search does this for every row of every step, on one thread. The compiler vectorises its loops over the lanes.

#include "generate/log_softmax.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

// The loader picks a clone before TSan has started.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define FUSEE_WIDEST_VECTORS [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define FUSEE_WIDEST_VECTORS
#endif

namespace fusee::generate {
namespace {

constexpr size_t lanes = 64;

/// For x up to 0, as 2^n * exp(r) with |r| <= ln(2) / 2, where seven terms of the series are exact to 2e-7.
[[gnu::always_inline]] inline float exponential(float x) {
  // Adding this leaves the nearest integer in the low bits.
  constexpr float rounder = 0x1.8p23F;
  // The bits of negative floats grow with their size.
  x = std::bit_cast<float>(std::min(std::bit_cast<uint32_t>(x), std::bit_cast<uint32_t>(-80.0F)));
  const float shifted = x * std::numbers::log2e_v<float> + rounder;
  const float r = x - (shifted - rounder) * std::numbers::ln2_v<float>;
  const float series =
      1 + r * (1 + r * (1 / 2.0F + r * (1 / 6.0F + r * (1 / 24.0F + r * (1 / 120.0F + r * (1 / 720.0F))))));
  return series *
         std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(rounder) + 127) << 23);
}

/// Calls `visit` with each logit and its lane.
template <class Visit>
[[gnu::always_inline]] inline void by_lanes(Scores logits, Visit visit) {
  float* next = logits.data();
  for (size_t run = 0; run < logits.size() / lanes; ++run, next += lanes)
    for (size_t lane = 0; lane < lanes; ++lane) visit(next[lane], lane);
  for (size_t lane = 0; lane < logits.size() % lanes; ++lane) visit(next[lane], lane);
}

}  // namespace

FUSEE_WIDEST_VECTORS void log_softmax(Scores logits) {
  std::array<float, lanes> highests;
  highests.fill(-INFINITY);
  by_lanes(logits, [&](float logit, size_t lane) { highests[lane] = logit > highests[lane] ? logit : highests[lane]; });
  const float highest = std::ranges::max(highests);
  std::array<float, lanes> sums{};
  by_lanes(logits, [&](float logit, size_t lane) { sums[lane] += exponential(logit - highest); });
  const auto log_total = static_cast<float>(std::log(std::accumulate(sums.begin(), sums.end(), 0.0)));
  by_lanes(logits, [&](float& logit, size_t) { logit = logit - highest - log_total; });
}

}  // namespace fusee::generate
