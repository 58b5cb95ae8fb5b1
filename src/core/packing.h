#pragma once

#include <string>
#include <vector>

namespace fusee {

/// How some of a program's inputs are made, once, from frozen weights.
struct Packing {
  /// The weights, by their places among the inputs. One that the program no longer reads itself is left empty there.
  std::vector<size_t> sources;
  /// The text of a graph from those weights to the new inputs.
  std::string recipe;
};

}  // namespace fusee
