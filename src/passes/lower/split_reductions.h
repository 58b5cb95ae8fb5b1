#pragma once

#include "graph/graph.h"

namespace fusee {

/// Cuts long reductions with few results into chunks that threads can share. The chunks have a fixed size, so the bits
/// do not depend on the number of threads.
int split_reductions(Graph& graph);

}  // namespace fusee
