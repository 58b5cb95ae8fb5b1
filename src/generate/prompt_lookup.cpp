#include "generate/prompt_lookup.h"

#include <algorithm>
#include <tuple>

namespace fusee::generate {
namespace {

/// A longer one says no more about what follows.
constexpr size_t longest_match = 16;

}  // namespace

Tokens PromptLookup::guess(std::span<const int64_t> sequence, size_t most) const {
  size_t best = 0;
  size_t follower = 0;
  // Of equal matches the latest wins.
  for (size_t end = sequence.size() - 1; end > best && best < longest_match; --end) {
    size_t length = 0;
    while (length < std::min(end, longest_match) &&
           sequence[end - 1 - length] == sequence[sequence.size() - 1 - length])
      ++length;
    if (length > best) std::tie(best, follower) = std::pair(length, end);
  }
  if (best < needed_match_) return {};
  Tokens guessed(std::min(most, best - needed_match_ + 2));
  // A match near the end is a cycle, which goes on.
  for (size_t i = 0; i < guessed.size(); ++i) guessed[i] = sequence[follower + i % (sequence.size() - follower)];
  return guessed;
}

void PromptLookup::learn(size_t right) {
  needed_match_ = std::clamp(right == 0 ? needed_match_ + 1 : needed_match_ - 1, shortest_match, longest_match);
}

}  // namespace fusee::generate
