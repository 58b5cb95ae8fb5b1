#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace fusee {

/// How a token is chosen from logits. The steps come in the order of these members, as they do in transformers.
struct Sampling {
  /// Divides the positive logits of tokens that have occurred, and multiplies the negative ones.
  float repetition_penalty = 1;
  /// At 0 the likeliest token is taken.
  float temperature = 0;
  /// 0 keeps all. Tokens that tie with the last one stay.
  int64_t top_k = 0;
  /// Keeps the fewest of the likeliest tokens that have this much probability.
  float top_p = 1;
  /// Drops those with less than this share of the likeliest one's.
  float min_p = 0;
};

/// `earlier` are the sequence's tokens so far. It changes `logits`. Throws if it is to draw from NaN or infinity.
int64_t choose_token(std::span<float> logits, std::span<const int64_t> earlier, const Sampling& sampling,
                     std::mt19937_64& random);

}  // namespace fusee
