#pragma once

#include "graph/graph.h"

namespace fusee {

/// Reorders the nodes so that collectives start early and are waited for late. The starts and the call-outs keep their
/// order, which is the same on every rank. Returns the number of collectives that now have an anchor to hide behind.
int overlap_collectives(Graph& graph);

}  // namespace fusee
