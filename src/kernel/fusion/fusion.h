#pragma once

#include <unordered_set>

#include "graph/graph.h"
#include "graph/target.h"

namespace fusee::kernel {

/// The nodes whose values get memory. Each of them that is computed is one kernel, which takes in all that leads up to
/// it from other stored nodes: at most one anchor, and any amount of elementwise and index work.
/// Those in `required` are among them.
std::unordered_set<const Node*> choose_stored(const Graph& graph, const Target& target,
                                              std::unordered_set<const Node*> required = {});

/// Whether the node is a `concat` of so many parts that several kernels write them into its storage. A single kernel's
/// code would hold them all, and the time to compile a function grows faster than its size.
bool is_wide_concat(const Node& node);
/// A wide concat's operands, cut into the runs that share a kernel.
std::vector<std::span<Node* const>> parts_by_kernel(const Node& concat);

/// Whether the node can raise. Such a node is always stored, so it raises even if few of its elements are used.
bool may_fault(const Node& node);

}  // namespace fusee::kernel
