#pragma once

#include <string>

namespace fusee {

/// What `quantize` did with a weight that a product reads.
struct WeightNote {
  /// Its position among the program's inputs.
  size_t input = 0;
  /// The name of a WeightFormat, or empty if the weight stays exact.
  std::string format;
  /// Why it stays exact.
  std::string reason;
  /// Only the programs of a `.fusee` file have names.
  std::string name;

  bool operator==(const WeightNote&) const = default;
};

}  // namespace fusee
