#include "passes/simplify/remove_dead_code.h"

#include "passes/analysis/liveness.h"

namespace fusee {

int remove_dead_code(Graph& graph) {
  const ReadCounts live = live_nodes(graph);
  return static_cast<int>(std::erase_if(graph.nodes, [&](const auto& node) { return !live.contains(node.get()); }));
}

}  // namespace fusee
