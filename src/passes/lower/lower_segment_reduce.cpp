#include "passes/lower/lower_segment_reduce.h"

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor scattered(const Tensor& rows, const Tensor& bounds, const std::string& kind) {
  const Sym& count = rows.size(0);
  const Tensor marks = scatter(full({DType::i64, {count + 1}}, 0), full(bounds.type, 1), {bounds}, "sum");
  // A row's place is the number of bounds up to it, so the first and the last take the rows that no segment has.
  const Tensor places = call_primitive(Prim::scan, {slice(marks, 0, 0, count)}, {Shape{0}, std::string("sum")});
  const Tensor start = full({rows.dtype(), {bounds.size(0) + 1, rows.size(1)}}, identity_of(kind, rows.dtype()));
  const Tensors indices = indices_along(0, broadcast_to(unsqueeze(places, 1), rows.sizes()));
  return slice(scatter(start, rows, indices, kind), 0, 1, bounds.size(0) - 1);
}

}  // namespace

int lower_segment_reduce(Graph& graph) {
  const TraceScope trace(graph);
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::segment_reduce) return nullptr;
    return scattered(traced_tensor(node.operands[0]), traced_tensor(node.operands[1]), node.kind()).node;
  });
}

}  // namespace fusee
