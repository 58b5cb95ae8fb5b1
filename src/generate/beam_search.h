#pragma once

#include "generate/search.h"

namespace fusee::generate {

std::unique_ptr<Search> make_beam_search(SearchRules rules, std::span<const Tokens> prompts);

}  // namespace fusee::generate
