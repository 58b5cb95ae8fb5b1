#pragma once

#include "graph/graph.h"

namespace fusee {

/// Makes the scatters that add floats deterministic on a GPU.
int order_additions(Graph& graph);

}  // namespace fusee
