// Beam search with transformers' rules. Each step ranks all continuations of a prompt's beams. Those of the very best
// that end become results, and the best that do not end are the next beams.

#include "generate/beam_search.h"

#include <algorithm>
#include <cmath>

#include "generate/log_softmax.h"

namespace fusee::generate {
namespace {

/// transformers adds this to the score of a beam that is only there to fill a row.
constexpr float handicap = -1e9F;

class BeamSearch final : public Search {
 public:
  BeamSearch(const SearchRules& rules, std::span<const Tokens> prompts)
      : Search(rules, prompts, rules.beams.count), beams_(sequences_.size()), prompts_(prompts.size()) {
    for (size_t row = 0; row < beams_.size(); ++row)
      beams_[row] = {
          .tokens = sequences_[row], .start = prompt_length, .score = row % rows_per_prompt == 0 ? 0 : handicap};
  }

  std::vector<SearchResult> results() const override {
    std::vector<SearchResult> all;
    for (size_t prompt = 0; prompt < prompts_.size(); ++prompt) {
      const Tokens& row = sequences_[prompt * rows_per_prompt];
      std::vector<SearchResult> best = prompts_[prompt].ended;
      best.resize(rules.results_per_prompt,
                  {.tokens = {row.begin(), row.begin() + static_cast<ptrdiff_t>(prompt_length)}, .score = handicap});
      all.insert(all.end(), best.begin(), best.end());
    }
    return all;
  }

 private:
  struct Prompt {
    /// The best first.
    std::vector<SearchResult> ended;
    bool is_settled = false;
  };

  bool has_ended(size_t row) const override { return prompts_[row / rows_per_prompt].is_settled; }

  float penalized(float score, int64_t length) const {
    const auto added = static_cast<double>(length - static_cast<int64_t>(prompt_length));
    return score / static_cast<float>(std::pow(added, rules.beams.length_penalty));
  }

  /// So many that a full set of beams is left, even if each beam has all stop tokens among them.
  size_t continuations_per_prompt() const {
    return std::max<size_t>(2, 1 + rules.stop_tokens.size()) * rows_per_prompt;
  }

  /// The best first.
  std::vector<SearchResult> continuations_of(size_t prompt, std::span<const Scores> scores) const {
    struct Continuation {
      float score;
      size_t row;
      int64_t token;
    };
    const size_t first = prompt * rows_per_prompt;
    std::vector<Continuation> all;
    for (size_t row = first; row < first + rows_per_prompt; ++row)
      for (const int64_t token : likeliest_tokens(scores[row], continuations_per_prompt()))
        all.push_back({scores[row][token] + beams_[row].score, row, token});
    std::ranges::stable_sort(all, std::greater(), &Continuation::score);
    all.resize(continuations_per_prompt(), {-INFINITY, first, 0});
    std::vector<SearchResult> continued;
    for (const auto& [score, row, token] : all) {
      SearchResult& beam = continued.emplace_back(beams_[row]);
      beam.score = score;
      beam.tokens.push_back(token);
      ++beam.length;
      beam.rows.push_back(static_cast<int64_t>(row));
    }
    return continued;
  }

  std::vector<bool> which_end(const std::vector<SearchResult>& continuations) const {
    std::vector<bool> ends(continuations.size());
    if (rules.hooks.ends) {
      std::vector<Tokens> sequences;
      for (const SearchResult& each : continuations) sequences.push_back(each.tokens);
      ends = rules.hooks.ends(sequences);
    }
    for (size_t i = 0; i < ends.size(); ++i) {
      const Tokens& tokens = continuations[i].tokens;
      if (std::ssize(tokens) >= rules.longest || std::ranges::count(rules.stop_tokens, tokens.back()) > 0)
        ends[i] = true;
    }
    return ends;
  }

  void note_result(Prompt& prompt, SearchResult result) const {
    result.score = penalized(result.score, std::ssize(result.tokens));
    if (prompt.is_settled || result.score <= handicap) return;
    const auto place = std::ranges::upper_bound(prompt.ended, result.score, std::greater(), &SearchResult::score);
    prompt.ended.insert(place, std::move(result));
    if (prompt.ended.size() > rows_per_prompt) prompt.ended.pop_back();
  }

  bool may_improve(const Prompt& prompt, const SearchResult& best_beam) const {
    using enum BeamRules::Stopping;
    const bool is_full = prompt.ended.size() == rows_per_prompt;
    if (is_full && rules.beams.stopping == when_full) return false;
    const bool gains_by_length = rules.beams.stopping == never_early && rules.beams.length_penalty > 0;
    return penalized(best_beam.score, gains_by_length ? rules.longest : std::ssize(best_beam.tokens)) >
           (is_full ? prompt.ended.back().score : handicap);
  }

  bool choose(std::span<const Scores> logits) override {
    for (const Scores row : logits)
      if (!row.empty()) log_softmax(row);
    constrain(logits);
    std::vector<SearchResult> continuations;
    for (size_t prompt = 0; prompt < prompts_.size(); ++prompt)
      std::ranges::move(continuations_of(prompt, logits), std::back_inserter(continuations));
    const std::vector<bool> ends = which_end(continuations);

    for (size_t prompt = 0; prompt < prompts_.size(); ++prompt) {
      const size_t first = prompt * continuations_per_prompt();
      const auto own = std::span(continuations).subspan(first, continuations_per_prompt());
      for (size_t rank = 0; rank < own.size(); ++rank) {
        if (!ends[first + rank]) continue;
        if (rank < rows_per_prompt) note_result(prompts_[prompt], own[rank]);
        own[rank].score += handicap;
      }
      std::ranges::stable_sort(own, std::greater(), &SearchResult::score);
      prompts_[prompt].is_settled |= !may_improve(prompts_[prompt], own[0]);
      for (size_t beam = 0; beam < rows_per_prompt; ++beam) {
        const size_t row = prompt * rows_per_prompt + beam;
        beams_[row] = std::move(own[beam]);
        sequences_[row] = beams_[row].tokens;
        parents_[row] = beams_[row].rows.back();
      }
    }
    return std::ranges::count(ends, false) > 0 && !std::ranges::all_of(prompts_, &Prompt::is_settled);
  }

  std::vector<SearchResult> beams_;
  std::vector<Prompt> prompts_;
};

}  // namespace

std::unique_ptr<Search> make_beam_search(SearchRules rules, std::span<const Tokens> prompts) {
  return std::make_unique<BeamSearch>(rules, prompts);
}

}  // namespace fusee::generate
