#pragma once

#include "graph/graph.h"

namespace fusee {

/// Computes GELU, and the exponentials of sigmoid and SiLU, to three or four digits, and divides by constants through
/// their inverses, wherever the operand comes from a product of quantised activations and so has only two.
int approximate_activations(Graph& graph);

}  // namespace fusee
