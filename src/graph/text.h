#pragma once

#include <string>
#include <string_view>

#include "graph/graph.h"

namespace fusee {

/// The graph as text, a line per node: `%2 = slice(%0; 1, 0, s0, 1) : f32[4, s0]`.
std::string to_text(const Graph& graph);

/// The graph that `to_text` wrote. A node's type may be left out. Throws, naming the line, on anything else.
Graph parse_graph(std::string_view text);

std::string text_of(const Attribute& attribute);

}  // namespace fusee
