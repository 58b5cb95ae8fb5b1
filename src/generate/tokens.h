#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fusee::generate {

using Tokens = std::vector<int64_t>;
/// One number for each token of the vocabulary.
using Scores = std::span<float>;

}  // namespace fusee::generate
