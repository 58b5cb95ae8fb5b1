// How tokens are chosen from logits. A search extends all of its sequences together, as transformers does a batch.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "generate/constraints.h"
#include "generate/sampling.h"

namespace fusee::generate {

/// The caller's own code. Each may be empty. `scores` have a row for each of the sequences.
struct Hooks {
  using Sequences = std::span<const Tokens>;

  std::function<void(Sequences, Scores scores)> see_logits;
  std::function<Tokens(size_t prompt, const Tokens& sequence)> allowed_tokens;
  /// May change them, after the constraints and before any sampling.
  std::function<void(Sequences, Scores scores)> process_scores;
  /// Each has just got a token. Not with beams.
  std::function<void(Sequences)> see_tokens;
  /// Says which of them end here.
  std::function<std::vector<bool>(Sequences)> ends;
};

/// The tokens whose entries are not 0, for `Hooks::allowed_tokens`.
Tokens tokens_in_mask(std::span<const uint8_t> mask);

struct BeamRules {
  enum class Stopping : uint8_t { when_full, by_estimate, never_early };

  int64_t count = 1;
  double length_penalty = 1;
  Stopping stopping = Stopping::by_estimate;
};

struct SearchRules {
  Constraints constraints;
  Sampling sampling;
  BeamRules beams;
  Hooks hooks;
  int64_t results_per_prompt = 1;
  Tokens stop_tokens;
  /// What a sequence gets once it has ended. Without it, tokens are chosen for it until all have ended.
  std::optional<int64_t> padding;
  /// With the prompt.
  int64_t longest = 0;
  uint64_t seed = 0;
  bool keeps_log_probabilities = false;
  size_t alternatives = 0;
  /// For each prompt, the length of its left padding, which the repetition penalty skips. It may be empty.
  std::vector<size_t> paddings;
};

struct SearchResult {
  /// With the prompt.
  Tokens tokens;
  /// Where the new tokens start, and how many there are, without those that follow its end.
  size_t start = 0;
  size_t length = 0;
  /// Under the model's own distribution, of each new token, if the rules ask for them.
  std::vector<float> log_probabilities;
  /// In the place of each of those, the likeliest tokens with theirs.
  std::vector<std::vector<std::pair<int64_t, float>>> alternatives;
  /// With beams: the sum of its tokens' scores after the length penalty, and the row that each token extended.
  float score = 0;
  Tokens rows;

  std::span<const int64_t> added() const { return std::span(tokens).subspan(start, length); }
  /// Adds what `other` has from its new token with this index on.
  void append(const SearchResult& other, size_t index);
};

class Search {
 public:
  /// `prompts` are of one length. Each gets `rows_per_prompt` neighbouring rows.
  Search(SearchRules rules, std::span<const Tokens> prompts, size_t rows_per_prompt);
  virtual ~Search() = default;

  const SearchRules rules;
  const size_t rows_per_prompt;
  const size_t prompt_length;

  const std::vector<Tokens>& sequences() const { return sequences_; }
  /// For each row, the one whose sequence it continued at the last `extend`.
  const std::vector<size_t>& parents() const { return parents_; }
  /// At the start, only the first row of each prompt does.
  bool needs_logits(size_t row) const;

  /// Adds a token to each row, and returns whether the search goes on. It changes the logits, which are empty for rows
  /// that need none.
  bool extend(std::span<const Scores> logits);
  virtual std::vector<SearchResult> results() const = 0;
  /// The first result as far as it is certain, or null.
  virtual const SearchResult* first_so_far() const { return nullptr; }

 protected:
  virtual bool has_ended(size_t row) const = 0;
  /// Appends the tokens, and sets the parents. Rows that have ended may have no logits.
  virtual bool choose(std::span<const Scores> logits) = 0;

  /// Applies the constraints and the hooks.
  void constrain(std::span<const Scores> scores);

  std::vector<Tokens> sequences_;
  std::vector<size_t> parents_;

 private:
  bool is_at_start() const { return sequences_[0].size() == prompt_length; }
  bool shows_all_scores() const { return rules.hooks.see_logits || rules.hooks.process_scores; }

  /// A copy of all rows, where hooks want them in one piece or rows start from the same logits.
  std::vector<float> table_;
};

/// Greedy search or sampling, or beam search if the rules have several beams.
std::unique_ptr<Search> make_search(SearchRules rules, std::span<const Tokens> prompts);

}  // namespace fusee::generate
