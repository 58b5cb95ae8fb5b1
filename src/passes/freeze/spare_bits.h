// On a CPU, `int4` has a budget of 4.5 bits a weight, but its codes and scales take only 4.25. The layers where a fifth
// or sixth bit buys most get the rest.
#pragma once

#include "passes/freeze/freeze_weights.h"
#include "passes/freeze/frozen_inputs.h"

namespace fusee {

/// A matmul whose weights are to be quantised to so many bits.
struct NarrowLayer {
  const Node* matmul = nullptr;
  /// [depth, columns].
  const Node* weights = nullptr;
  int bits = 4;
};

/// Raises the bits of some of `layers`, which are in the graph's order. Those that share their activations are raised
/// together, since they become one matmul. It goes by their measured harm, or else by where they are in the graph.
void spend_spare_bits(std::vector<NarrowLayer>& layers, const Graph& graph, const Freezing& freezing,
                      const FrozenInputs& frozen);

}  // namespace fusee
