#pragma once

#include "graph/graph.h"

namespace fusee {

/// Spells out each `grouped_matmul` whose weights have not been packed.
int lower_grouped_matmul(Graph& graph);

}  // namespace fusee
