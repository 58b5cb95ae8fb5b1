#pragma once

#include "graph/collective.h"

namespace fusee {

/// Turns a group's sums that lead to a norm into a reduce-scatter, the norm of this rank's rows, and an all-gather.
/// The graph must have no dead code. Returns the number of all-reduces that it replaced.
int sequence_parallel(Graph& graph, const ProcessGroup& group);

}  // namespace fusee
