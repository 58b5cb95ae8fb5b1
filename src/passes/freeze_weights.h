#pragma once

#include <string>

#include "graph/graph.h"

namespace fusee {

struct Freezing {
  /// The inputs that keep their values from call to call.
  std::vector<size_t> inputs;
  /// The name of a WeightFormat. If empty, weights keep their precision.
  std::string format;
  /// Of the CPU's vectors of f32, or 0 for a GPU.
  int lanes = 0;
  /// Whether the CPU's products in this format round their activations to bf16.
  bool rounds_activations = false;
};

/// Has matmuls read frozen weights in a packed form, from new inputs that `graph.packings` describes. With `merges`,
/// those that share their activations become one, as Q, K and V do. Returns the number of matmuls that it replaced.
int freeze_weights(Graph& graph, const Freezing& freezing, bool merges);

}  // namespace fusee
