#pragma once

#include "graph/graph.h"

namespace fusee {

/// Makes the scatters that add floats deterministic on a GPU.
int order_additions(Graph& graph);

/// Replaces each `scatter_reduce`, for which a GPU has no atomics.
int lower_scatter_reduce(Graph& graph);

}  // namespace fusee
