#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites the spelled-out forms of layer normalisation as `layer_norm`, whatever their dimensions and epsilon.
int recognize_layer_norm(Graph& graph);

}  // namespace fusee
