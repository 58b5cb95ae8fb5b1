#pragma once

#include "graph/graph.h"

namespace fusee {

/// Spells out each `repack` as shifts of integers.
int lower_repack(Graph& graph);

}  // namespace fusee
