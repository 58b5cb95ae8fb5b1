#pragma once

#include "graph/collective.h"

namespace fusee {

/// Cuts a matmul before a reduce-scatter, and the matmuls after an all-gather, into a chunk of rows for each rank, so
/// that one chunk travels while the next is computed. The graph must have no dead code. Returns the number of
/// collectives that it replaced.
int collective_fusion(Graph& graph, const ProcessGroup& group);

}  // namespace fusee
