#include "passes/lower/lower_scatter.h"

#include "graph/rewrite.h"

namespace fusee {

int lower_scatter(Graph& graph) {
  const int rewrites = rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::scatter && node.op != Prim::scatter_reduce) return nullptr;
    Node* base = graph.copy(node.operands[0]);
    std::vector<Node*> places(node.operands.begin() + 1, node.operands.end());
    places[0] = base;
    return graph.add(Prim::update, {base, graph.add(Prim::gather, places), node.operands[1]}, {node.combine()});
  });
  std::erase_if(graph.nodes, [](const auto& node) { return node->op == Prim::scatter_reduce; });
  return rewrites;
}

}  // namespace fusee
