#pragma once

#include "graph/graph.h"

namespace fusee {

/// Removes the nodes that no output or effect depends on. Inputs stay.
int remove_dead_code(Graph& graph);

}  // namespace fusee
