#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites each `segment_reduce` as a `scatter` of the rows to their segments, for a GPU.
int lower_segment_reduce(Graph& graph);

}  // namespace fusee
