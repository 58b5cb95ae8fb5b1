#pragma once

#include "graph/graph.h"

namespace fusee {

/// Where an image after a ReLU is quantised for a convolution anyway, has residual additions read those bytes too,
/// so that its floats are never stored. Its size does not count, or a result would depend on the sizes that were seen
/// before.
int keep_bytes(Graph& graph);

}  // namespace fusee
