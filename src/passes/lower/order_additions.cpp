#include "passes/lower/order_additions.h"

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/ordered_sums.h"

namespace fusee {

int order_additions(Graph& graph) {
  const TraceScope trace(graph);
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::scatter || !node.accumulates() || !is_float(node.type.dtype)) return nullptr;
    Tensors indices;
    for (Node* index : std::span(node.operands).subspan(2)) indices.push_back(traced_tensor(index));
    return scatter_add_in_order(traced_tensor(node.operands[0]), traced_tensor(node.operands[1]), indices).node;
  });
}

}  // namespace fusee
