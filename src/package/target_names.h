#pragma once

#include <string>
#include <vector>

namespace fusee {

/// What a model's matmuls could use beyond a family's plain vectors.
struct Products {
  bool of_bytes = false;
  bool of_bf16 = false;
};

/// The targets that users' names stand for, each once. No name means all processors of the host's family.
/// Throws BadInput, listing the names, for an unknown one.
std::vector<std::string> expand_targets(const std::vector<std::string>& names, Products products);

}  // namespace fusee
