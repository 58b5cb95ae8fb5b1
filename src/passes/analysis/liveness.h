#pragma once

#include <unordered_map>

#include "graph/graph.h"

namespace fusee {

using ReadCounts = std::unordered_map<const Node*, int>;

/// The nodes that an output or an effect depends on, each with the number of times that such nodes and outputs read it.
ReadCounts live_nodes(const Graph& graph);

}  // namespace fusee
