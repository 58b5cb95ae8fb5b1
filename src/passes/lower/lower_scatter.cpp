#include "passes/lower/lower_scatter.h"

#include "graph/rewrite.h"

namespace fusee {

int lower_scatter(Graph& graph) {
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::scatter) return nullptr;
    Node* base = graph.copy(node.operands[0]);
    std::vector<Node*> places(node.operands.begin() + 1, node.operands.end());
    places[0] = base;
    return graph.add(Prim::update, {base, graph.add(Prim::gather, places), node.operands[1]}, node.attributes);
  });
}

}  // namespace fusee
