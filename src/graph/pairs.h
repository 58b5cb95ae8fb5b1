#pragma once

#include "graph/graph.h"

namespace fusee {

/// Whether a node puts two values side by side in a last dimension of 2, as the parts of complex numbers are.
inline bool is_pair(const Node& node) {
  return node.op == Prim::concat && node.operands.size() == 2 && node.dim() == node.rank() - 1 &&
         node.operands[0]->sizes().back() == 1 && node.operands[1]->sizes().back() == 1;
}

}  // namespace fusee
