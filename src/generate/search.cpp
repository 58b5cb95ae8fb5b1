#include "generate/search.h"

#include <algorithm>

#include "generate/beam_search.h"
#include "generate/log_softmax.h"

namespace fusee::generate {
namespace {

/// Each row takes its likeliest token, or draws one.
class PlainSearch final : public Search {
 public:
  PlainSearch(const SearchRules& rules, std::span<const Tokens> prompts)
      : Search(rules, prompts, rules.results_per_prompt), random_(rules.seed), has_ended_(sequences_.size()) {
    for (const Tokens& sequence : sequences_) results_.push_back({sequence, prompt_length});
  }

  std::vector<SearchResult> results() const override { return results_; }
  const SearchResult* first_so_far() const override { return results_.size() == 1 ? results_.data() : nullptr; }

 private:
  bool has_ended(size_t row) const override { return has_ended_[row] && rules.padding; }

  bool choose(std::span<const Scores> logits) override {
    std::vector<std::vector<float>> unconstrained(rules.keeps_log_probabilities ? logits.size() : 0);
    for (size_t row = 0; row < unconstrained.size(); ++row) {
      unconstrained[row].assign(logits[row].begin(), logits[row].end());
      if (!has_ended(row)) log_softmax(unconstrained[row]);
    }
    constrain(logits);
    for (size_t row = 0; row < sequences_.size(); ++row) {
      const bool is_padding = has_ended(row);
      results_[row].length += has_ended_[row] ? 0 : 1;
      const int64_t token = is_padding ? *rules.padding : choose_token(logits[row], rules.sampling, random_);
      sequences_[row].push_back(token);
      results_[row].tokens.push_back(token);
      if (!unconstrained.empty() && !has_ended_[row]) note_log_probabilities(results_[row], unconstrained[row]);
      if (std::ranges::count(rules.stop_tokens, token) > 0) has_ended_[row] = true;
    }
    if (rules.hooks.see_tokens) rules.hooks.see_tokens(sequences_);
    const std::vector<bool> ends = rules.hooks.ends ? rules.hooks.ends(sequences_) : std::vector<bool>();
    for (size_t row = 0; row < ends.size(); ++row) has_ended_[row] = has_ended_[row] || ends[row];
    return std::ssize(sequences_[0]) < rules.longest && std::ranges::count(has_ended_, false) > 0;
  }

  void note_log_probabilities(SearchResult& result, std::span<const float> all) const {
    result.log_probabilities.push_back(all[result.tokens.back()]);
    auto& alternatives = result.alternatives.emplace_back();
    if (rules.alternatives == 0) return;
    for (const int64_t token : likeliest_tokens(all, rules.alternatives)) alternatives.emplace_back(token, all[token]);
  }

  std::mt19937_64 random_;
  std::vector<bool> has_ended_;
  std::vector<SearchResult> results_;
};

}  // namespace

Tokens tokens_in_mask(std::span<const uint8_t> mask) {
  Tokens tokens;
  for (size_t token = 0; token < mask.size(); ++token)
    if (mask[token] != 0) tokens.push_back(static_cast<int64_t>(token));
  return tokens;
}

void SearchResult::append(const SearchResult& other, size_t index) {
  for (; index < other.length; ++index, ++length) {
    tokens.push_back(other.added()[index]);
    if (other.log_probabilities.empty()) continue;
    log_probabilities.push_back(other.log_probabilities[index]);
    alternatives.push_back(other.alternatives[index]);
  }
}

Search::Search(SearchRules rules, std::span<const Tokens> prompts, size_t rows_per_prompt)
    : rules(std::move(rules)), rows_per_prompt(rows_per_prompt), prompt_length(prompts[0].size()) {
  for (const Tokens& prompt : prompts) sequences_.insert(sequences_.end(), rows_per_prompt, prompt);
  parents_.resize(sequences_.size());
}

bool Search::needs_logits(size_t row) const {
  return is_at_start() ? row % rows_per_prompt == 0 : !has_ended(row) || shows_all_scores();
}

bool Search::extend(std::span<const Scores> logits) {
  const bool starts = is_at_start();
  const auto source_of = [&](size_t row) { return starts ? row - row % rows_per_prompt : row; };
  std::vector<Scores> rows(logits.begin(), logits.end());
  if (shows_all_scores() || (starts && rows_per_prompt > 1)) {
    const size_t vocabulary = logits[0].size();
    table_.resize(rows.size() * vocabulary);
    for (size_t row = 0; row < rows.size(); ++row) {
      rows[row] = std::span(table_).subspan(row * vocabulary, vocabulary);
      std::ranges::copy(logits[source_of(row)], rows[row].begin());
    }
  }
  if (rules.hooks.see_logits) rules.hooks.see_logits(sequences_, table_);
  for (size_t row = 0; row < rows.size(); ++row) parents_[row] = row;
  const bool goes_on = choose(rows);
  for (size_t& parent : parents_) parent = source_of(parent);
  return goes_on;
}

void Search::constrain(std::span<const Scores> scores) {
  for (size_t row = 0; row < scores.size(); ++row)
    if (!scores[row].empty())
      apply_early_constraints(rules.constraints, sequences_[row],
                              rules.paddings.empty() ? 0 : rules.paddings[row / rows_per_prompt], scores[row]);
  for (size_t prompt = 0; rules.hooks.allowed_tokens && prompt < scores.size() / rows_per_prompt; ++prompt) {
    std::vector<Tokens> allowed;
    std::vector<Scores> rows;
    for (size_t row = prompt * rows_per_prompt; row < (prompt + 1) * rows_per_prompt; ++row) {
      if (scores[row].empty()) continue;
      allowed.push_back(rules.hooks.allowed_tokens(prompt, sequences_[row]));
      rows.push_back(scores[row]);
    }
    allow_only(allowed, rows);
  }
  for (const Scores row : scores)
    if (!row.empty()) apply_rules(rules.constraints.late_rules, std::ssize(sequences_[0]), row);
  if (rules.hooks.process_scores) rules.hooks.process_scores(sequences_, table_);
}

std::unique_ptr<Search> make_search(SearchRules rules, std::span<const Tokens> prompts) {
  if (rules.beams.count > 1) return make_beam_search(std::move(rules), prompts);
  return std::make_unique<PlainSearch>(rules, prompts);
}

}  // namespace fusee::generate
