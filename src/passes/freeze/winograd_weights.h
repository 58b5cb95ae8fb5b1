#pragma once

#include "dispatch/value.h"
#include "graph/graph.h"
#include "graph/sites.h"
#include "graph/target.h"

namespace fusee {

/// The side of the tiles with which Winograd's algorithm is fastest for a convolution with frozen weights, or 0 if it
/// does not suit it or the direct one is faster. `sites` may be null.
int choose_winograd_side(const Graph& graph, const Node& convolution, const Target& target, Sites* sites);

/// From [filters, channels, 3, 3] to a packed matrix of [filters, points x channels].
Tensors winograd_weights(const Tensor& weight, int side);

}  // namespace fusee
