#pragma once

#include "core/function_ref.h"
#include "graph/graph.h"

namespace fusee {

using Replacements = std::unordered_map<const Node*, Node*>;

/// Visits the nodes in order, each with its operands already replaced. `visit` may add nodes, which follow the visited
/// one, and may name replacements for that node or for later ones. Replaced nodes stay until dead code is removed.
/// A visit that would have a value read after an update has overwritten it is undone.
/// Returns the number of replacements.
int rewrite_many(Graph& graph, FunctionRef<void(Node&, Replacements&)> visit);

/// The same, for a rule that returns the visited node's replacement, or null to keep it.
int rewrite(Graph& graph, FunctionRef<Node*(Node&)> rule);

}  // namespace fusee
