#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites each `top_k` as whole sorts of fewer elements, for a GPU.
int lower_top_k(Graph& graph);

}  // namespace fusee
