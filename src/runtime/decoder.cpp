#include "runtime/decoder.h"

#include <algorithm>
#include <cmath>

namespace fusee {

bool Decoder::extend(std::span<float> logits, std::span<int64_t> next) {
  const size_t vocabulary = logits.size() / sequences.size();
  has_ended.resize(sequences.size());
  for (size_t row = 0; row < sequences.size(); ++row) {
    const std::span<float> own = logits.subspan(row * vocabulary, vocabulary);
    const auto rule_out = [&](const std::vector<int64_t>& tokens) {
      for (int64_t token : tokens)
        if (token >= 0 && token < std::ssize(own)) own[token] = -INFINITY;
    };
    rule_out(suppressed_tokens);
    if (std::ssize(sequences[row]) < shortest) rule_out(stop_tokens);
    // An ended row is fed its last token again, since the padding may lie outside the vocabulary.
    if (!has_ended[row]) next[row] = choose_token(own, sequences[row], sampling, random);
    sequences[row].push_back(has_ended[row] ? padding : next[row]);
    if (std::ranges::count(stop_tokens, next[row]) > 0) has_ended[row] = true;
  }
  return std::ssize(sequences[0]) < longest && std::ranges::count(has_ended, false) > 0;
}

}  // namespace fusee
