#include "generate/constraints.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace fusee::generate {
namespace {

bool exists(int64_t token, Scores scores) { return token >= 0 && token < std::ssize(scores); }

void add_bias(const SequenceBias& bias, std::span<const int64_t> sequence, Scores scores) {
  const auto before = std::span(bias.tokens).first(bias.tokens.size() - 1);
  require<BadInput>(exists(bias.tokens.back(), scores),
                    "fusee: cannot bias or ban the token {}, since the vocabulary has {}", bias.tokens.back(),
                    scores.size());
  if (before.size() <= sequence.size() && std::ranges::equal(before, sequence.last(before.size())))
    scores[bias.tokens.back()] += bias.bias;
}

void penalize(std::span<const int64_t> earlier, float penalty, Scores scores) {
  std::vector<bool> is_done(scores.size());
  for (int64_t token : earlier) {
    if (!exists(token, scores) || is_done[token]) continue;
    is_done[token] = true;
    scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
  }
}

void ban_repeats(std::span<const int64_t> sequence, size_t size, Scores scores) {
  for (size_t first = 0; first + size <= sequence.size(); ++first)
    if (const int64_t last = sequence[first + size - 1];
        exists(last, scores) && std::ranges::equal(sequence.subspan(first, size - 1), sequence.last(size - 1)))
      scores[last] = -INFINITY;
}

}  // namespace

void apply_early_constraints(const Constraints& constraints, const Tokens& sequence, size_t padding, Scores scores) {
  for (const SequenceBias& bias : constraints.biases) add_bias(bias, sequence, scores);
  if (constraints.repetition_penalty != 1)
    penalize(std::span(sequence).subspan(std::min(padding, sequence.size())), constraints.repetition_penalty, scores);
  if (constraints.unique_ngram > 0) ban_repeats(sequence, constraints.unique_ngram, scores);
  apply_rules(constraints.early_rules, std::ssize(sequence), scores);
}

void apply_rules(std::span<const TokenRule> rules, int64_t length, Scores scores) {
  for (const TokenRule& rule : rules) {
    if (length < rule.from || length >= rule.until) continue;
    if (rule.is_forced) std::ranges::fill(scores, -INFINITY);
    for (int64_t token : rule.tokens) {
      require(exists(token, scores) || !rule.is_forced, "fusee: cannot force the token {}, since the vocabulary has {}",
              token, scores.size());
      if (exists(token, scores)) scores[token] = rule.is_forced ? 0 : -INFINITY;
    }
  }
}

void allow_only(std::span<const Tokens> allowed, std::span<const Scores> rows) {
  bool leaves_any = false;
  for (size_t row = 0; row < rows.size(); ++row) {
    require<BadInput>(!allowed[row].empty(), "fusee: the list of allowed tokens is empty.");
    for (int64_t token : allowed[row]) {
      require<BadInput>(exists(token, rows[row]), "fusee: cannot allow the token {}, since the vocabulary has {}",
                        token, rows[row].size());
      leaves_any |= rows[row][token] != -INFINITY;
    }
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    std::vector<float> kept;
    for (int64_t token : allowed[row]) kept.push_back(leaves_any ? rows[row][token] : 0);
    std::ranges::fill(rows[row], -INFINITY);
    for (size_t i = 0; i < kept.size(); ++i) rows[row][allowed[row][i]] = kept[i];
  }
}

}  // namespace fusee::generate
