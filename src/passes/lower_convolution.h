#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites each `convolution` as a matmul with windows of its input, or, if it is depthwise, as a sum over them.
int lower_convolution(Graph& graph);

}  // namespace fusee
