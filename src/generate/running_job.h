#pragma once

#include <exception>

#include "generate/job.h"
#include "generate/kv_cache.h"
#include "generate/prompt_lookup.h"

namespace fusee::generate {

/// A job while it runs: its search, and how far the model has read each row. Here a token's index counts from the
/// first that the model reads, which leaves out left padding if the model ignores it.
class RunningJob {
 public:
  struct Row {
    /// Beyond `read`, it has the tokens of the step that is being made.
    CachedSequence cached;
    size_t read = 0;
    /// Once the encoder has run.
    std::optional<Slots> source;
    /// For its last token, and then for each guess. Empty until the model has read that far.
    std::vector<std::vector<float>> logits;
  };

  RunningJob(Job job, const ModelTraits& traits, KvCache& cache);

  const Job job;
  const std::unique_ptr<Search> search;
  std::vector<Row> rows;
  bool has_ended = false;
  std::exception_ptr error;

  const Prompt& prompt_of(size_t row) const { return job.prompts[row / search->rows_per_prompt]; }
  std::span<const int64_t> tokens_of(size_t row) const;
  /// Tokens up to here are read in chunks. Later ones are read singly, also the second time, so that no bit changes.
  size_t prefill_end(size_t row) const { return prefill_length_ - layout_of(row).skipped; }
  /// Those before this index are read as embeddings.
  size_t embedded_end(size_t row) const {
    return prompt_of(row).embed ? search->prompt_length - layout_of(row).skipped : 0;
  }
  bool needs_step(size_t row) const { return search->needs_logits(row) && rows[row].logits.empty(); }

  bool is_shown(size_t row, size_t index) const;
  bool hides_any(size_t row) const { return layout_of(row).hides_any; }
  int64_t position_of(size_t row, size_t index) const;
  /// See `RopeTraits`. Tokens whose frequencies are the same get the same number.
  int64_t reach_at(size_t row, size_t index) const;
  /// Whether the row's keys follow from its tokens alone.
  bool can_share(size_t row) const;

  /// The tokens that may follow those of its only row.
  Tokens guess();
  void stop_guessing() { most_guesses_ = 0; }
  /// If every row has its logits, extends the search by a token, and by one more for each guess that was right.
  void advance();

  bool holds_pages() const;
  /// Frees them. The rows will be read again.
  void release_pages();
  /// Ends it, and leaves its sequences to the cache.
  void end(std::exception_ptr failure = nullptr);

 private:
  struct Layout {
    size_t skipped = 0;
    bool hides_any = false;
    /// Those of the prompt's tokens, with the skipped ones.
    std::vector<int64_t> positions;
  };

  const Layout& layout_of(size_t row) const { return layouts_[row / search->rows_per_prompt]; }
  bool extend(size_t turn);
  void follow_parents();
  void retire(size_t row);

  const ModelTraits& traits_;
  KvCache& cache_;
  std::vector<Layout> layouts_;
  /// With the padding.
  size_t prefill_length_;
  /// Over all prompts: the highest position, and the highest of their last tokens.
  int64_t highest_position_ = 0;
  int64_t highest_last_position_ = 0;
  int64_t most_guesses_ = job.most_guesses;
  PromptLookup lookup_;
  /// Each token of a draft costs a step of the assistant, so drafts are little longer than what was right of the last.
  size_t draft_length_ = 4;
};

}  // namespace fusee::generate
