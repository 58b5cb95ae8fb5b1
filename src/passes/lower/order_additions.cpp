#include "passes/lower/order_additions.h"

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/ordered_sums.h"

namespace fusee {
namespace {

int order_scatters(Graph& graph, FunctionRef<bool(const Node&)> wanted) {
  const TraceScope trace(graph);
  return rewrite(graph, [&](Node& node) -> Node* {
    if (!wanted(node)) return nullptr;
    Tensors indices;
    for (Node* index : std::span(node.operands).subspan(2)) indices.push_back(traced_tensor(index));
    const Tensor x = traced_tensor(node.operands[0]);
    return scatter_in_order(x, traced_tensor(node.operands[1]), indices, node.combine()).node;
  });
}

}  // namespace

int order_additions(Graph& graph) {
  return order_scatters(graph, [](const Node& node) {
    return node.op == Prim::scatter && node.accumulates() && is_float(node.type.dtype);
  });
}

int lower_scatter_reduce(Graph& graph) {
  const auto lacks_atomics = [](const Node& node) { return node.op == Prim::scatter_reduce; };
  const int rewrites = order_scatters(graph, lacks_atomics);
  std::erase_if(graph.nodes, [&](const auto& node) { return lacks_atomics(*node); });
  return rewrites;
}

}  // namespace fusee
