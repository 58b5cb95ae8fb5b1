#include "passes/lower/lower_scatter.h"

#include <unordered_set>

#include "graph/rewrite.h"

namespace fusee {

int lower_scatter(Graph& graph) {
  std::unordered_set<const Node*> bases;
  const int rewrites = rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::scatter && node.op != Prim::scatter_reduce) return nullptr;
    Node* base = graph.copy(node.operands[0]);
    bases.insert(base);
    std::vector<Node*> places(node.operands.begin() + 1, node.operands.end());
    places[0] = base;
    return graph.add(Prim::update, {base, graph.add(Prim::gather, places), node.operands[1]}, {node.combine()});
  });
  // The copy that an output's scatter writes into can be that output's storage.
  for (Node*& output : graph.outputs) {
    Node* update = output->op == Prim::copy ? output->operands[0] : nullptr;
    if (update != nullptr && update->op == Prim::update && update->operands[0]->op == Prim::copy &&
        update->operands[0]->strides() == output->strides() && bases.erase(update->operands[0]) > 0)
      output = update;
  }
  std::erase_if(graph.nodes, [](const auto& node) { return node->op == Prim::scatter_reduce; });
  return rewrites;
}

}  // namespace fusee
