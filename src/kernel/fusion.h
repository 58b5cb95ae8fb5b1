#pragma once

#include <unordered_set>

#include "graph/graph.h"
#include "kernel/target.h"

namespace fusee::kernel {

/// The nodes whose values get memory. Each of them that is computed is one kernel, which takes in all that leads up to
/// it from other stored nodes: at most one anchor, and any amount of elementwise and index work.
/// Those in `required` are among them.
std::unordered_set<const Node*> choose_stored(const Graph& graph, const Target& target,
                                              std::unordered_set<const Node*> required = {});

/// Whether the node can raise. Such a node is always stored, so it raises even if few of its elements are used.
bool may_fault(const Node& node);

}  // namespace fusee::kernel
