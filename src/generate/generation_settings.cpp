#include "generate/generation_settings.h"

#include <algorithm>

#include "core/error.h"

namespace fusee {
namespace {

constexpr int64_t default_new_tokens = 20;
/// Far more than any cache holds, and small enough that sums of lengths cannot overflow.
constexpr int64_t most_tokens = int64_t{1} << 60;

Sampling sampling_for(const GenerationSettings& settings) {
  const auto checked = [](std::string_view name, double value, bool is_valid) {
    require<BadInput>(is_valid, "fusee.generate: {} cannot be {}.", name, value);
    return static_cast<float>(value);
  };
  const auto share = [&](std::string_view name, double value) {
    return checked(name, value, value >= 0 && value <= 1);
  };
  const float penalty = checked("repetition_penalty", settings.repetition_penalty, settings.repetition_penalty > 0);
  if (!settings.do_sample) return {penalty};
  require<BadInput>(settings.top_k >= 0, "fusee.generate: top_k cannot be {}.", settings.top_k);
  return {penalty, checked("temperature", settings.temperature, settings.temperature > 0), settings.top_k,
          share("top_p", settings.top_p), share("min_p", settings.min_p)};
}

int64_t longest_for(const GenerationSettings& settings, int64_t length, int64_t most_positions) {
  const int64_t usual = most_positions > 0 ? std::min(default_new_tokens, most_positions - length) : default_new_tokens;
  const int64_t added = settings.max_new_tokens.value_or(
      settings.max_length ? std::max(*settings.max_length, -most_tokens) - length : usual);
  require<BadInput>(added >= 1, "fusee.generate: max_new_tokens or max_length leaves {} tokens to add to {}.", added,
                    length);
  return length + std::min(added, most_tokens);
}

/// In the order of transformers' logits processors. `longest` is the settings' limit, and `end` the loop's.
std::vector<TokenRule> rules_for(const GenerationSettings& settings, int64_t length, int64_t longest, int64_t end) {
  const int64_t shortest =
      settings.min_new_tokens ? length + std::min(*settings.min_new_tokens, most_tokens) : settings.min_length;
  const int64_t first_free = length == 1 && !settings.forced_bos_token_id.empty() ? 2 : length;
  std::vector<TokenRule> rules{{settings.eos_token_id, 0, shortest},
                               {settings.forced_bos_token_id, 1, 2, true},
                               {settings.forced_eos_token_id, longest - 1, longest, true},
                               {settings.suppress_tokens, 0, end},
                               {settings.begin_suppress_tokens, first_free, first_free + 1}};
  std::erase_if(rules, [](const TokenRule& rule) { return rule.tokens.empty(); });
  return rules;
}

}  // namespace

Decoder decoder_for(const GenerationSettings& settings, const StoppingCriteria& criteria,
                    std::vector<std::vector<int64_t>> prompts, int64_t most_positions) {
  const int64_t length = std::ssize(prompts.at(0));
  const int64_t longest = longest_for(settings, length, most_positions);
  Decoder decoder;
  decoder.sampling = sampling_for(settings);
  decoder.longest = std::max(criteria.max_length.value_or(longest), length + 1);
  decoder.rules = rules_for(settings, length, longest, decoder.longest);
  if (!criteria.replace_eos) decoder.stop_tokens = settings.eos_token_id;
  const std::vector<int64_t>& padding = settings.pad_token_id.empty() ? settings.eos_token_id : settings.pad_token_id;
  if (!padding.empty() && (criteria.have_eos || !settings.eos_token_id.empty())) decoder.padding = padding[0];
  decoder.sequences = std::move(prompts);
  return decoder;
}

}  // namespace fusee
