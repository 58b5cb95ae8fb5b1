// transformers' settings for generation, by their names there, and the Decoder that honours them.
#pragma once

#include "generate/decoder.h"

namespace fusee {

struct GenerationSettings {
  using Tokens = std::vector<int64_t>;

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

  double repetition_penalty = 1;
  bool do_sample = false;
  /// These count only with `do_sample`.
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  double min_p = 0;
};

/// What the caller's stopping criteria take over. In transformers, each replaces the one that the settings would make.
struct StoppingCriteria {
  std::optional<int64_t> max_length;
  bool replace_eos = false;
  /// Whether any of them ends single sequences, which are then padded.
  bool have_eos = false;
};

/// `prompts` are of one length. `most_positions` is the model's limit, or 0. Throws BadInput for a setting out of
/// range.
Decoder decoder_for(const GenerationSettings& settings, const StoppingCriteria& criteria,
                    std::vector<std::vector<int64_t>> prompts, int64_t most_positions);

}  // namespace fusee
