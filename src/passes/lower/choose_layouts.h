#pragma once

#include "graph/graph.h"
#include "graph/target.h"

namespace fusee {

/// Chooses the order of dimensions in memory for every value, so that kernels read and write whole vectors.
/// A GPU's matmuls give rows, and so its convolutions give the channels innermost.
int choose_layouts(Graph& graph, const Target& target);
/// Gives each node the layout that would follow from its operands' on a GPU, and changes nothing else.
void predict_gpu_layouts(Graph& graph);

}  // namespace fusee
