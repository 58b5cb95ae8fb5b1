// transformers' settings for generation, by their names there, and the job that honours them.
#pragma once

#include "generate/job.h"

namespace fusee::generate {

struct Settings {
  std::optional<int64_t> max_new_tokens;
  std::optional<int64_t> max_length;
  std::optional<int64_t> min_new_tokens;
  int64_t min_length = 0;

  Tokens eos_token_id;
  Tokens pad_token_id;
  Tokens forced_bos_token_id;
  Tokens forced_eos_token_id;
  Tokens suppress_tokens;
  Tokens begin_suppress_tokens;
  std::vector<Tokens> bad_words_ids;
  std::vector<std::pair<Tokens, double>> sequence_bias;
  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;

  int64_t num_return_sequences = 1;
  int64_t num_beams = 1;
  /// These count only with several beams.
  double length_penalty = 1;
  BeamRules::Stopping early_stopping = BeamRules::Stopping::by_estimate;

  bool do_sample = false;
  /// These count only with `do_sample`.
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;

  int64_t prompt_lookup_num_tokens = 7;

  /// Fusee's own.
  std::optional<int64_t> seed;
  bool share_prefixes = true;
  bool log_probabilities = false;
  int64_t alternatives = 0;
};

/// What the caller's stopping criteria take over. In transformers, each replaces the one that the settings would make.
struct StoppingCriteria {
  std::optional<int64_t> max_length;
  bool replace_eos = false;
  /// Whether any of them ends single sequences, which are then padded.
  bool have_eos = false;
};

/// `most_positions` is the model's limit, or 0. Throws BadInput for a setting out of range.
Job job_for(const Settings& settings, const StoppingCriteria& criteria, std::vector<Prompt> prompts,
            int64_t most_positions);

}  // namespace fusee::generate
