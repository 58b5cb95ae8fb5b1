#pragma once

#include "graph/graph.h"

namespace fusee {

/// Whether a node mixes elements along its `dims` and keeps all other positions apart, as a reduction or a norm does.
inline bool works_along_dims(const Node& node) {
  return node.op == Prim::reduce || node.op == Prim::scan || node.op == Prim::argsort || node.op == Prim::top_k ||
         node.op == Prim::layer_norm || node.op == Prim::rms_norm || node.op == Prim::softmax;
}

}  // namespace fusee
