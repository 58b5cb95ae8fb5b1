#pragma once

#include <optional>

#include "graph/graph.h"

namespace fusee {

/// A symbol for each dimension's position, with the dimension as its id. One of size 1 gets 0.
Index every_position(const Shape& sizes);

/// The element at `index` of an i64 tensor, if it is plain arithmetic on `iota` and `full`.
std::optional<Sym> index_value(const Node& node, const Index& index);

/// Whether an index is the same all along `dim`, since it is broadcast there.
bool is_constant_along(const Node* index, int dim);

}  // namespace fusee
