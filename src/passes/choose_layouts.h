#pragma once

#include "graph/graph.h"

namespace fusee {

/// Chooses the order of dimensions in memory for every value, so that kernels read and write whole vectors.
int choose_layouts(Graph& graph);

}  // namespace fusee
