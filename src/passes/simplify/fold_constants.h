#pragma once

#include "graph/graph.h"

namespace fusee {

/// Computes small nodes that depend on constants alone. One that would raise is left to do so at run time.
int fold_constants(Graph& graph);

}  // namespace fusee
