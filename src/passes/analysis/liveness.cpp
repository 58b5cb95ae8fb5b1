#include "passes/analysis/liveness.h"

namespace fusee {

ReadCounts live_nodes(const Graph& graph) {
  ReadCounts live(graph.nodes.size());
  // The caller sees every version of an input's storage.
  for (const auto& node : graph.nodes)
    if (node->op == Prim::input || (node->op == Prim::update && live.contains(node->operands[0])))
      live.try_emplace(node.get());
  for (const Node* output : graph.outputs) ++live[output];
  for (size_t position = graph.nodes.size(); position-- > 0;) {
    const Node& node = *graph.nodes[position];
    if (node.op == Prim::call_out || node.op == Prim::result || node.op == Prim::wait || node.is(Family::control))
      live.try_emplace(&node);
    if (!live.contains(&node)) continue;
    for (const Node* operand : node.operands) ++live[operand];
  }
  return live;
}

}  // namespace fusee
