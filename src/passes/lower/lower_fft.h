#pragma once

#include "graph/graph.h"
#include "graph/target.h"

namespace fusee {

/// Rewrites each `fft` as short ones that the CPU's kernel takes, with their tables, or for a GPU as short sums.
int lower_fft(Graph& graph, const Target& target);

}  // namespace fusee
