#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "graph/graph.h"

namespace fusee {

/// The value of a `full` once it is cast. Empty if that takes a kernel: to wrap a symbolic value, for example.
std::optional<Attribute> cast_fill(const Node& full, DType to);

/// The bytes of one element of a `full`, unless its value is symbolic.
std::optional<std::string> fill_bytes(const Node& full);

/// The element with these bytes, as the value of a `full`.
Attribute fill_value(DType dtype, std::string_view bytes);

/// A view or a cast of a `full` as a `full` of its own. Null for any other node.
Node* refill(Graph& graph, const Node& node);

}  // namespace fusee
