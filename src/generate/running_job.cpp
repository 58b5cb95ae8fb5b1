#include "generate/running_job.h"

#include <algorithm>

#include "core/counters.h"

namespace fusee::generate {
namespace {

std::unique_ptr<Search> search_for(const Job& job) {
  std::vector<Tokens> prompts;
  for (const Prompt& prompt : job.prompts) prompts.push_back(prompt.tokens);
  return make_search(job.rules, prompts);
}

}  // namespace

RunningJob::RunningJob(Job given, const ModelTraits& traits, KvCache& cache)
    : job(std::move(given)),
      search(search_for(job)),
      rows(search->sequences().size(), {cache.empty()}),
      traits_(traits),
      cache_(cache),
      prefill_length_(search->prompt_length) {
  for (const Prompt& prompt : job.prompts) {
    Layout& layout = layouts_.emplace_back();
    // As in transformers, padding is at position 0, and the reply counts on from the prompt's last position.
    int64_t shown = 0;
    for (size_t i = 0; i < prompt.tokens.size(); ++i) {
      const bool is_padding = !prompt.mask.empty() && !prompt.mask[i];
      layout.positions.push_back(is_padding ? 0 : shown++);
      const bool is_skipped = shown == 0 && traits.ignores_padding && i + 1 < prompt.tokens.size();
      layout.skipped += is_skipped ? 1 : 0;
      layout.hides_any |= is_padding && !is_skipped;
    }
    highest_position_ = std::max(highest_position_, shown - 1);
    highest_last_position_ = std::max(highest_last_position_, layout.positions.back());
  }
}

std::span<const int64_t> RunningJob::tokens_of(size_t row) const {
  return std::span(search->sequences()[row]).subspan(layout_of(row).skipped);
}

bool RunningJob::is_shown(size_t row, size_t index) const {
  const std::vector<bool>& mask = prompt_of(row).mask;
  index += layout_of(row).skipped;
  return index >= mask.size() || mask[index];
}

int64_t RunningJob::position_of(size_t row, size_t index) const {
  const Layout& layout = layout_of(row);
  index += layout.skipped;
  if (index < layout.positions.size()) return layout.positions[index];
  return layout.positions.back() + 1 + static_cast<int64_t>(index - layout.positions.size());
}

int64_t RunningJob::reach_at(size_t row, size_t index) const {
  const RopeTraits& rope = traits_.rope;
  if (rope.limit == 0) return 0;
  index += layout_of(row).skipped;
  const auto added = static_cast<int64_t>(std::max(index + 1, prefill_length_) - search->prompt_length);
  const int64_t highest = std::max(index < prefill_length_ ? highest_position_ : 0, highest_last_position_ + added);
  return std::clamp(highest + 1, rope.limit, rope.is_dynamic ? INT64_MAX : rope.limit + 1);
}

bool RunningJob::can_share(size_t row) const {
  return job.shares_prefixes && !hides_any(row) && !prompt_of(row).source && !prompt_of(row).embed &&
         reach_at(row, std::max<size_t>(rows[row].cached.size(), 1) - 1) == traits_.rope.limit;
}

Tokens RunningJob::guess() {
  const Tokens& sequence = search->sequences()[0];
  int64_t most = std::min(most_guesses_, job.rules.longest - 1 - std::ssize(sequence));
  // A guess is checked with the frequencies of its step, and must have a position that the model knows.
  for (const int64_t limit : {traits_.rope.limit, traits_.context})
    if (limit > 0 && (traits_.rope.is_dynamic || std::ssize(sequence) <= limit))
      most = std::min(most, limit - std::ssize(sequence));
  if (most <= 0) return {};
  Tokens guessed =
      job.draft ? job.draft(sequence, std::min<size_t>(most, draft_length_)) : lookup_.guess(sequence, most);
  const auto is_unknown = [&](int64_t token) { return token < 0 || token >= traits_.vocabulary; };
  guessed.erase(std::ranges::find_if(guessed, is_unknown), guessed.end());
  return guessed;
}

bool RunningJob::extend(size_t turn) {
  std::vector<Scores> logits;
  for (Row& row : rows) logits.push_back(row.logits.empty() ? Scores() : row.logits[turn]);
  return search->extend(logits);
}

void RunningJob::advance() {
  static std::atomic<double>& guessed_tokens = counter("generation.guessed_tokens");
  static std::atomic<double>& accepted_tokens = counter("generation.accepted_tokens");
  for (size_t row = 0; row < rows.size(); ++row)
    if (needs_step(row)) return;
  bool goes_on = extend(0);
  if (Row& only = rows[0]; only.logits.size() > 1) {
    // Each token is chosen as if nothing had been guessed, so even samples are the same.
    size_t right = 0;
    while (goes_on && right + 1 < only.logits.size() && only.cached.tokens[only.read] == tokens_of(0).back()) {
      ++only.read;
      goes_on = extend(++right);
    }
    guessed_tokens += static_cast<double>(only.logits.size() - 1);
    accepted_tokens += static_cast<double>(right);
    lookup_.learn(right);
    draft_length_ = right + 2;
    only.cached.truncate(only.read);
  }
  for (Row& row : rows) row.logits.clear();
  follow_parents();
  if (!goes_on) return end();
  if (std::ssize(search->sequences()[0]) == traits_.rope.rereads_at) {
    release_pages();
    prefill_length_ = traits_.rope.rereads_at;
  }
  for (size_t row = 0; row < rows.size(); ++row)
    search->needs_logits(row) ? cache_.slide(rows[row].cached) : retire(row);
}

void RunningJob::follow_parents() {
  const std::vector<size_t>& parents = search->parents();
  std::vector<std::pair<size_t, Row>> heirs;
  for (size_t row = 0; row < rows.size(); ++row)
    if (parents[row] != row) heirs.emplace_back(row, rows[parents[row]]);
  for (auto& [row, heir] : heirs) rows[row] = std::move(heir);
}

void RunningJob::retire(size_t number) {
  Row& row = rows[number];
  row.cached.truncate(row.read);
  if (can_share(number)) cache_.keep(std::move(row.cached));
  row = {cache_.empty()};
}

bool RunningJob::holds_pages() const {
  return std::ranges::any_of(rows, [](const Row& row) { return row.cached.size() > 0 || row.source; });
}

void RunningJob::release_pages() {
  for (Row& row : rows) row = {cache_.empty()};
}

void RunningJob::end(std::exception_ptr failure) {
  has_ended = true;
  error = std::move(failure);
  for (size_t row = 0; row < rows.size(); ++row) retire(row);
}

}  // namespace fusee::generate
