#pragma once

#include "graph/graph.h"

namespace fusee {

/// Replaces each node that repeats an earlier one's operation, operands and attributes with that one.
int merge_duplicates(Graph& graph);

}  // namespace fusee
