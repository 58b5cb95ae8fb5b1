#pragma once

#include "graph/graph.h"

namespace fusee {

/// Rewrites softmax(q kᵀ scale + mask) v as `attention`, and turns its masks of 0 and minus infinity into bool ones.
int recognize_attention(Graph& graph);

}  // namespace fusee
