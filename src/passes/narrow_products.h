#pragma once

#include "graph/graph.h"

namespace fusee {

/// Gives a matmul or an attention its operands in half precision, if all were only widened from it. The values stay
/// the same, and a GPU can then use its tensor cores.
int narrow_products(Graph& graph);

}  // namespace fusee
