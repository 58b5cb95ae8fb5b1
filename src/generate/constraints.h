#pragma once

#include "generate/tokens.h"

namespace fusee::generate {

/// Bans some tokens, or all others, while a sequence's length is in [from, until).
struct TokenRule {
  Tokens tokens;
  int64_t from = 0;
  int64_t until = 0;
  /// One of `tokens` is chosen, each with the same probability.
  bool is_forced = false;
};

/// Is added to the score of the last of `tokens`, where the sequence ends in the others.
struct SequenceBias {
  Tokens tokens;
  float bias = 0;
};

/// What changes the scores before a token is chosen, in the order of transformers' logits processors.
struct Constraints {
  std::vector<SequenceBias> biases;
  /// Divides the positive scores of tokens that have occurred, and multiplies the negative ones.
  float repetition_penalty = 1;
  /// No run of so many tokens comes twice. 0 allows any.
  int64_t unique_ngram = 0;
  std::vector<TokenRule> early_rules;
  /// These follow the caller's list of allowed tokens. A later rule overrides an earlier one.
  std::vector<TokenRule> late_rules;
};

/// All but the late rules. The penalty skips the first `padding` tokens.
void apply_early_constraints(const Constraints& constraints, const Tokens& sequence, size_t padding, Scores scores);
void apply_rules(std::span<const TokenRule> rules, int64_t length, Scores scores);

/// Bans all tokens but the allowed ones, in the rows of one prompt. If that leaves none in any row, the allowed ones
/// become equally likely instead.
void allow_only(std::span<const Tokens> allowed, std::span<const Scores> rows);

}  // namespace fusee::generate
