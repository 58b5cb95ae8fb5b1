#include "generate/job.h"

#include <algorithm>

#include "core/error.h"

namespace fusee::generate {

void skip_padding_in_penalty(Job& job, size_t placeholders) {
  for (const Prompt& prompt : job.prompts)
    job.rules.paddings.push_back(placeholders + (std::ranges::find(prompt.mask, true) - prompt.mask.begin()));
}

void check_prompts(const Job& job, const ModelTraits& traits) {
  const bool has_encoder = !traits.pools.empty() && traits.pools.back().kind == PoolTraits::Kind::source;
  require<BadInput>(!job.prompts.empty(), "fusee: there is no prompt.");
  for (const Prompt& prompt : job.prompts) {
    require<BadInput>(!prompt.tokens.empty(), "fusee: the prompt is empty.");
    require<BadInput>(prompt.tokens.size() == job.prompts[0].tokens.size() &&
                          (prompt.mask.empty() || prompt.mask.size() == prompt.tokens.size()),
                      "fusee: the prompts and their masks differ in length.");
    require<BadInput>(has_encoder == (prompt.source && !prompt.source->mask.empty()), "fusee: the model {}.",
                      has_encoder ? "needs an input for its encoder" : "has no encoder");
    for (const int64_t token : prompt.tokens)
      require<IndexOutOfRange>(prompt.embed || (token >= 0 && token < traits.vocabulary),
                               "fusee: index out of range: the prompt has the token {}, but the vocabulary has {}.",
                               token, traits.vocabulary);
  }
}

void fit_to_context(Job& job, const ModelTraits& traits) {
  if (traits.context == 0) return;
  const int64_t length = std::ssize(job.prompts.at(0).tokens);
  require<BadInput>(length <= traits.context, "fusee: the prompt has {} tokens, but the model's context has {}.",
                    length, traits.context);
  // The last token is never read.
  job.rules.longest = std::min(job.rules.longest, traits.context + 1);
}

}  // namespace fusee::generate
