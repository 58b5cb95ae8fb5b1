#include "passes/lower/overflow_to_nan.h"

#include "graph/rewrite.h"

namespace fusee {

int overflow_to_nan(Graph& graph) {
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::cast || node.type.dtype != DType::e4m3) return nullptr;
    // Halfway from 448 to the next step, which is the last value that rounds down.
    constexpr double limit = 464;
    Node* value = graph.add(Prim::cast, {node.operands[0]}, {DType::f32});
    Node* overflows = graph.add(Prim::less, {graph.full(value->type, limit), graph.add(Prim::abs, {value})});
    Node* bits = graph.add(Prim::bitcast, {graph.replay(node, value)}, {DType::u8});
    Node* signed_nan = graph.add(Prim::bit_or, {bits, graph.full(bits->type, 0x7f)});
    return graph.add(Prim::bitcast, {graph.add(Prim::where, {overflows, signed_nan, bits})}, {DType::e4m3});
  });
}

}  // namespace fusee
