// Products whose rows each have one of several matrices, as in a mixture of experts.
//
// `grouped_matmul(rows [count, depth], matrices [groups, depth, columns], numbers [count])` multiplies each row by the
// matrix with its number. The numbers ascend, so the rows of a group form a *run*.
//
// A `packed_matmul` does the same if it has two more operands: the numbers, and the bounds of the runs that are not
// empty. Its words then hold whole panels of each matrix in turn.
#pragma once

#include "graph/graph.h"

namespace fusee {

inline bool has_runs(const Node& node) {
  return node.op == Prim::packed_matmul && node.operands.back()->type.dtype == DType::i64;
}

/// Null if its format has none, or leaves them to the epilogue.
inline const Node* scales_of(const Node& packed_matmul) {
  return packed_matmul.operands.size() % 2 == 1 ? packed_matmul.operands[2] : nullptr;
}

/// Before weights are packed.
inline bool multiplies_matrices(const Node& node) { return node.op == Prim::matmul || node.op == Prim::grouped_matmul; }

}  // namespace fusee
