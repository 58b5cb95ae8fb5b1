#pragma once

#include "graph/graph.h"

namespace fusee {

/// Makes casts to e4m3 give NaN for what is too large, instead of the largest value.
int overflow_to_nan(Graph& graph);

}  // namespace fusee
