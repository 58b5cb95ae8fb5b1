#pragma once

#include "graph/graph.h"

namespace fusee {

/// Where a large image after a ReLU is quantised for a convolution anyway, has residual additions read those bytes too,
/// so that its floats are never stored.
int keep_bytes(Graph& graph);

}  // namespace fusee
