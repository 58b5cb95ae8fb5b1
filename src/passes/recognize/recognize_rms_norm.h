#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites the spelled-out forms of RMS normalisation as `rms_norm`, whatever their dimensions and epsilon.
int recognize_rms_norm(Graph& graph);

}  // namespace fusee
