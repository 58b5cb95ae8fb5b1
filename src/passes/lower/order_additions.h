#pragma once

#include "graph/graph.h"

namespace fusee {

/// Makes the scatters that add floats deterministic on a GPU.
int order_additions(Graph& graph);

/// Replaces the scatters that combine by anything but a sum, for which a GPU has no atomics.
int lower_scatter_reduce(Graph& graph);

}  // namespace fusee
