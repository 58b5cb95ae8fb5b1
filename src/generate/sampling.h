#pragma once

#include <random>

#include "generate/tokens.h"

namespace fusee::generate {

/// How a token is chosen from logits. The steps come in the order of these members, as they do in transformers.
struct Sampling {
  /// At 0 the likeliest token is taken.
  float temperature = 0;
  /// 0 keeps all. Tokens that tie with the last one stay.
  int64_t top_k = 0;
  /// Keeps the fewest of the likeliest tokens that have this much probability.
  float top_p = 1;
  /// Drops those with less than this share of the likeliest one's.
  float min_p = 0;
};

/// Throws if it is to draw from NaN or infinity.
int64_t choose_token(std::span<const float> logits, const Sampling& sampling, std::mt19937_64& random);

/// At most `count` of those whose scores are above minus infinity, the best first. Throws at a NaN.
Tokens likeliest_tokens(std::span<const float> scores, size_t count);

}  // namespace fusee::generate
