#pragma once

#include "generate/tokens.h"

namespace fusee::generate {

/// Guesses that a sequence goes on as it did where its last tokens occurred before. The longer the match, the more
/// tokens it guesses. After wrong guesses it asks for a longer match.
class PromptLookup {
 public:
  Tokens guess(std::span<const int64_t> sequence, size_t most) const;
  /// How many tokens of the last guess were right.
  void learn(size_t right);

 private:
  static constexpr size_t shortest_match = 3;

  size_t needed_match_ = shortest_match;
};

}  // namespace fusee::generate
