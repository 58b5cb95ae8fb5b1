#pragma once

#include "graph/sites.h"
#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// Gives a CPU's 3 x 3 convolutions with frozen weights Winograd's algorithm, where that is faster. `sites` may be
/// null.
int use_winograd(Graph& graph, const Freezing& freezing, const Target& target, Sites* sites);

}  // namespace fusee
