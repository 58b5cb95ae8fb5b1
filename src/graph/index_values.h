#pragma once

#include <optional>

#include "graph/graph.h"

namespace fusee {

/// A symbol for each dimension's position, with the dimension as its id. One of size 1 gets 0.
Index every_position(const Shape& sizes);

/// The element at `index` of an i64 tensor, if it is plain arithmetic on `iota` and `full`.
std::optional<Sym> index_value(const Node& node, const Index& index);

}  // namespace fusee
