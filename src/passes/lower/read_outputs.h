#pragma once

#include "graph/graph.h"

namespace fusee {

/// Where a computed value is an output and has other users too, has those read the output, if it lies as the value
/// would. The value is then stored once, and no kernel copies it.
int read_outputs(Graph& graph);

}  // namespace fusee
