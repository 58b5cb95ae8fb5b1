#pragma once

#include "core/function_ref.h"
#include "graph/graph.h"

namespace fusee {

/// Chooses the order of dimensions in memory for every value, so that kernels read and write whole vectors.
int choose_layouts(Graph& graph);
/// A GPU's matmuls give rows, and so its convolutions give the channels innermost.
int choose_gpu_layouts(Graph& graph);
/// Gives each node the layout that would follow from its operands' if matmuls gave rows, and changes nothing else.
/// `has_channels_last` says which convolutions become such matmuls.
void predict_layouts(Graph& graph, FunctionRef<bool(const Node&)> has_channels_last);

}  // namespace fusee
