#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites each `argsort` that gives only the first few positions as whole sorts of fewer elements, for a GPU.
int lower_top_k(Graph& graph);

}  // namespace fusee
