#include "generate/drafting.h"

#include <algorithm>

namespace fusee::generate {

decltype(Job::draft) drafts_of(std::shared_ptr<Engine> assistant) {
  return [assistant = std::move(assistant)](const Tokens& sequence, size_t most) {
    const ModelTraits& traits = assistant->traits();
    const auto longest = static_cast<int64_t>(sequence.size() + most);
    if ((traits.context > 0 && longest > traits.context) || std::ranges::max(sequence) >= traits.vocabulary)
      return Tokens();
    const auto request = assistant->submit({.prompts = {{sequence}}, .rules = {.longest = longest}});
    const Tokens continued = assistant->results(*request)[0].tokens;
    return Tokens(continued.begin() + std::ssize(sequence), continued.end());
  };
}

}  // namespace fusee::generate
