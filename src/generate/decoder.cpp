#include "generate/decoder.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace fusee {
namespace {

void apply_rule(const TokenRule& rule, std::span<float> logits) {
  if (rule.is_forced) std::ranges::fill(logits, -INFINITY);
  for (int64_t token : rule.tokens) {
    const bool exists = token >= 0 && token < std::ssize(logits);
    require(exists || !rule.is_forced, "fusee: cannot force the token {}, since the vocabulary has {}", token,
            logits.size());
    if (exists) logits[token] = rule.is_forced ? 0 : -INFINITY;
  }
}

}  // namespace

bool Decoder::extend(std::span<float> logits, std::span<int64_t> next) {
  const size_t vocabulary = logits.size() / sequences.size();
  has_ended.resize(sequences.size());
  starts.resize(sequences.size());
  for (size_t row = 0; row < sequences.size(); ++row) {
    std::vector<int64_t>& sequence = sequences[row];
    if (has_ended[row] && padding) {
      // `next` keeps the row's last token, since the padding may lie outside the vocabulary.
      sequence.push_back(*padding);
      continue;
    }
    const std::span<float> own = logits.subspan(row * vocabulary, vocabulary);
    for (const TokenRule& rule : rules)
      if (rule.from <= std::ssize(sequence) && std::ssize(sequence) < rule.until) apply_rule(rule, own);
    next[row] = choose_token(own, std::span(sequence).subspan(starts[row]), sampling, random);
    sequence.push_back(next[row]);
    if (std::ranges::count(stop_tokens, next[row]) > 0) has_ended[row] = true;
  }
  return std::ssize(sequences[0]) < longest && std::ranges::count(has_ended, false) > 0;
}

}  // namespace fusee
