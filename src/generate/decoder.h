#pragma once

#include <optional>

#include "generate/sampling.h"

namespace fusee {

/// Bans some tokens, or all others, while a sequence's length is in [from, until).
struct TokenRule {
  std::vector<int64_t> tokens;
  int64_t from = 0;
  int64_t until = 0;
  /// One of `tokens` is chosen, each with the same probability.
  bool is_forced = false;
};

/// Extends a batch of sequences, a token at a time, until each has ended.
struct Decoder {
  /// Appends a token to each sequence, chosen from its row of `logits`, and writes them to `next`. Returns whether any
  /// goes on.
  bool extend(std::span<float> logits, std::span<int64_t> next);

  Sampling sampling;
  /// A later rule overrides an earlier one.
  std::vector<TokenRule> rules;
  std::vector<int64_t> stop_tokens;
  /// What a sequence gets once it has ended. Without it, tokens are chosen for it until all have ended.
  std::optional<int64_t> padding;
  int64_t longest = 0;
  std::mt19937_64 random;
  /// All of one length.
  std::vector<std::vector<int64_t>> sequences;
  /// For each sequence, the length of its left padding, which the repetition penalty skips.
  std::vector<size_t> starts;
  std::vector<bool> has_ended;
};

}  // namespace fusee
