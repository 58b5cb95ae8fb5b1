#pragma once

#include <map>

#include "graph/graph.h"

namespace fusee {

/// A copy of a graph in which the sizes with these ids are constants, or follow from the other sizes.
/// Guards hold the calls to that.
/// Throws Unsupported if those values break a guard while the other sizes are as they were traced.
Graph specialize(const Graph& graph, const std::map<int, Sym>& fixed);

}  // namespace fusee
