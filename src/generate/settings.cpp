#include "generate/settings.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace fusee::generate {
namespace {

constexpr int64_t default_new_tokens = 20;
/// Far more than any cache holds, and small enough that sums of lengths cannot overflow.
constexpr int64_t most_tokens = int64_t{1} << 60;

/// Each row has logits of its own, and each guess is a row.
constexpr int64_t most_rows_per_prompt = 4096;
constexpr int64_t most_guesses = 64;
constexpr int64_t most_alternatives = 64;

template <class Number>
Number checked(std::string_view name, Number value, bool is_valid) {
  require<BadInput>(is_valid, "fusee: {} cannot be {}.", name, value);
  return value;
}

template <class Number>
Number within(std::string_view name, Number value, int64_t least, int64_t most) {
  return checked(name, value, value >= static_cast<Number>(least) && value <= static_cast<Number>(most));
}

float positive(std::string_view name, double value) { return static_cast<float>(checked(name, value, value > 0)); }

Sampling sampling_for(const Settings& settings) {
  if (!settings.do_sample) return {};
  return {positive("temperature", settings.temperature), within("top_k", settings.top_k, 0, INT64_MAX),
          static_cast<float>(within("top_p", settings.top_p, 0, 1)),
          static_cast<float>(within("min_p", settings.min_p, 0, 1))};
}

std::vector<SequenceBias> biases_for(const Settings& settings) {
  std::vector<SequenceBias> biases;
  const auto add = [&](const char* name, const Tokens& tokens, double bias) {
    require<BadInput>(!tokens.empty(), "fusee: {} cannot have an empty list of tokens.", name);
    biases.push_back({tokens, static_cast<float>(checked(name, bias, !std::isnan(bias)))});
  };
  for (const auto& [tokens, bias] : settings.sequence_bias) add("sequence_bias", tokens, bias);
  for (const Tokens& word : settings.bad_words_ids)
    if (word.size() != 1 || std::ranges::count(settings.eos_token_id, word[0]) == 0)
      add("bad_words_ids", word, -INFINITY);
  return biases;
}

int64_t longest_for(const Settings& settings, int64_t length, int64_t most_positions) {
  const int64_t usual = most_positions > 0 ? std::min(default_new_tokens, most_positions - length) : default_new_tokens;
  const int64_t added = settings.max_new_tokens.value_or(
      settings.max_length ? std::max(*settings.max_length, -most_tokens) - length : usual);
  require<BadInput>(added >= 1, "fusee: max_new_tokens or max_length leaves {} tokens to add to {}.", added, length);
  return length + std::min(added, most_tokens);
}

/// `longest` is the settings' limit, and `end` the loop's.
Constraints constraints_for(const Settings& settings, int64_t length, int64_t longest, int64_t end) {
  const int64_t shortest =
      settings.min_new_tokens ? length + std::min(*settings.min_new_tokens, most_tokens) : settings.min_length;
  const int64_t first_free = length == 1 && !settings.forced_bos_token_id.empty() ? 2 : length;
  Constraints constraints{.biases = biases_for(settings),
                          .repetition_penalty = positive("repetition_penalty", settings.repetition_penalty),
                          .unique_ngram = std::min(settings.no_repeat_ngram_size, most_tokens),
                          .early_rules = {{settings.eos_token_id, 0, shortest}},
                          .late_rules = {{settings.forced_bos_token_id, 1, 2, true},
                                         {settings.forced_eos_token_id, longest - 1, longest, true},
                                         {settings.suppress_tokens, 0, end},
                                         {settings.begin_suppress_tokens, first_free, first_free + 1}}};
  std::erase_if(constraints.late_rules, [](const TokenRule& rule) { return rule.tokens.empty(); });
  return constraints;
}

void set_rows(SearchRules& rules, const Settings& settings) {
  const int64_t beams = within("num_beams", settings.num_beams, 1, most_rows_per_prompt);
  rules.beams = {beams, settings.length_penalty, settings.early_stopping};
  rules.results_per_prompt = within("num_return_sequences", settings.num_return_sequences, 1, most_rows_per_prompt);
  require<BadInput>(beams == 1 || !settings.do_sample,
                    "fusee.generate cannot honour num_beams={} with do_sample=True. Use model.generate.", beams);
  require<BadInput>(settings.do_sample || rules.results_per_prompt <= beams,
                    "fusee: num_return_sequences={} needs do_sample=True, or as many beams.", rules.results_per_prompt);
  checked("length_penalty", settings.length_penalty, std::isfinite(settings.length_penalty));
}

}  // namespace

Job job_for(const Settings& settings, const StoppingCriteria& criteria, std::vector<Prompt> prompts,
            int64_t most_positions) {
  const int64_t length = std::ssize(prompts.at(0).tokens);
  const int64_t longest = longest_for(settings, length, most_positions);
  Job job{.prompts = std::move(prompts),
          .most_guesses = within("prompt_lookup_num_tokens", settings.prompt_lookup_num_tokens, 0, most_guesses),
          .shares_prefixes = settings.share_prefixes};
  SearchRules& rules = job.rules;
  set_rows(rules, settings);
  rules.sampling = sampling_for(settings);
  rules.seed = settings.seed.value_or(0);
  rules.keeps_log_probabilities = settings.log_probabilities;
  rules.alternatives = within("alternatives", settings.alternatives, 0, most_alternatives);
  rules.longest = std::max(criteria.max_length.value_or(longest), length + 1);
  rules.constraints = constraints_for(settings, length, longest, rules.longest);
  if (!criteria.replace_eos) rules.stop_tokens = settings.eos_token_id;
  const Tokens& padding = settings.pad_token_id.empty() ? settings.eos_token_id : settings.pad_token_id;
  if (!padding.empty() && (criteria.have_eos || !settings.eos_token_id.empty())) rules.padding = padding[0];
  return job;
}

}  // namespace fusee::generate
