#pragma once

#include "graph/graph.h"
#include "graph/target.h"

namespace fusee::kernel {

/// The strides that a node's value has when it is stored.
Shape strides_of(const Node& node);

/// How many elements lie from the first to the last of a tensor with these strides.
Sym span_of(const Shape& sizes, const Shape& strides);

struct Location {
  const Node* base = nullptr;
  Sym offset;
};

/// Where an element lies in the value that `node` is a view of.
Location locate(const Node* node, Index index);

/// A symbol per dimension, to ask how an offset depends on each.
Index any_index(const Shape& sizes);

/// The distances between neighbours along the last two dimensions of a view.
struct MatrixStrides {
  Sym row;
  Sym column;
};

/// Empty if those distances are not the same everywhere.
std::optional<MatrixStrides> matrix_strides(const Node* node);

/// Whether a node is a view of a gather that takes whole rows of a stored table, as from a paged KV cache. Each of the
/// node's rows then lies together in memory.
bool has_gathered_rows(const Node* node);

/// Whether a CPU computes an attention one query at a time, and so can read gathered rows where they lie.
bool attends_by_steps(const Node& attention, const Target& target);

/// A matmul's vector lanes run along the dimension that its layout puts innermost. The operand that has this dimension
/// is packed into panels; the other is read where it lies, one broadcast element at a time.
int broadcast_operand(const Node& matmul);

}  // namespace fusee::kernel
