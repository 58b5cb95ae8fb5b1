#pragma once

#include "generate/model.h"
#include "generate/search.h"

namespace fusee::generate {

/// What an encoder reads for one prompt.
struct Source {
  /// For each of the encoder's positions, whether it counts.
  std::vector<bool> mask;
  /// Runs the encoder, and writes the keys and values of each position to these slots.
  std::function<void(std::span<const int64_t> slots)> encode;
};

struct Prompt {
  Tokens tokens;
  /// False for padding. Empty if there is none.
  std::vector<bool> mask;
  std::optional<Source> source;
  /// If set, the model reads embeddings in place of the tokens, which may then be negative. It is called before each
  /// step that reads some of them.
  std::function<void(size_t first, size_t count)> embed;
};

/// What a request asks for: replies to prompts of one length, under the same rules.
struct Job {
  std::vector<Prompt> prompts;
  SearchRules rules;
  /// Speculation checks up to so many tokens in a step, if the job has one sequence.
  int64_t most_guesses = 0;
  /// Guesses up to so many tokens after a sequence. If empty, they are looked up in the sequence itself.
  std::function<Tokens(const Tokens& sequence, size_t most)> draft;
  /// Whether it may use the keys of other sequences with the same start, and leave its own to them.
  bool shares_prefixes = true;
};

/// Has the repetition penalty pass over the prompts' left padding. As in transformers, that is counted from
/// the first token after the `placeholders` for embeddings.
void skip_padding_in_penalty(Job& job, size_t placeholders);

/// Throws if the model cannot read the job's prompts.
void check_prompts(const Job& job, const ModelTraits& traits);

/// Refuses prompts that fill the model's context, and ends replies where that does.
void fit_to_context(Job& job, const ModelTraits& traits);

}  // namespace fusee::generate
