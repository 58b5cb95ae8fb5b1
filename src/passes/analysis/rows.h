// A tensor as rows along its last dimension, which is how tokens lie in a transformer.
#pragma once

#include "graph/graph.h"

namespace fusee {

Sym row_count(const Node& node);
Shape with_width(Shape sizes, const Sym& width);

/// Whether a node is elementwise and cannot raise, so that it may also be worked out for rows of padding.
bool is_harmless_elementwise(const Node& node);
/// Whether a node is a reshape that leaves each row whole.
bool regroups_rows(const Node& node);

/// Whether a value is one number, or one row, that is repeated.
bool has_equal_rows(const Node& node);
/// Such a value with other sizes but the last.
Node* with_rows_repeated(Graph& graph, const Node& node, const Shape& sizes);

}  // namespace fusee
