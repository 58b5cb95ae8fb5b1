#pragma once

#include "graph/graph.h"

namespace fusee {

/// Removes operations that change nothing, and shortens chains of views and casts. Every rewrite keeps the exact bits.
int remove_noops(Graph& graph);

}  // namespace fusee
