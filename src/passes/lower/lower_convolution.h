#pragma once

#include "graph/sites.h"
#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// Chooses each convolution's algorithm, and rewrites it as that. On a CPU, those with narrow groups stay
/// convolutions, for which it has a kernel. `sites` may be null.
int lower_convolution(Graph& graph, const Freezing& freezing, const Target& target, bool allows_winograd, Sites* sites);

}  // namespace fusee
