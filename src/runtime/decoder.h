#pragma once

#include "runtime/sampling.h"

namespace fusee {

/// Extends a batch of sequences, a token at a time, until each has ended.
struct Decoder {
  /// Appends a token to each sequence, chosen from its row of `logits`, and writes them to `next`. A sequence that has
  /// ended gets the padding. Returns whether any goes on.
  bool extend(std::span<float> logits, std::span<int64_t> next);

  Sampling sampling;
  std::vector<int64_t> stop_tokens;
  std::vector<int64_t> suppressed_tokens;
  int64_t padding = 0;
  /// No stop token is chosen for a sequence that is shorter than `shortest`.
  int64_t shortest = 0;
  int64_t longest = 0;
  std::mt19937_64 random;
  /// All of one length.
  std::vector<std::vector<int64_t>> sequences;
  std::vector<bool> has_ended;
};

}  // namespace fusee
