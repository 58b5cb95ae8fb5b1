#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites the spelled-out forms of GELU, exact or with tanh, as `gelu`.
int recognize_gelu(Graph& graph);

}  // namespace fusee
