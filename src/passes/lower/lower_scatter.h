#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites each `scatter` and `scatter_reduce` as an update of a copy.
int lower_scatter(Graph& graph);

}  // namespace fusee
