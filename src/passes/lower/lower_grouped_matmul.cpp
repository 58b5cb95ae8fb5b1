#include "passes/lower/lower_grouped_matmul.h"

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/experts.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// Blocks copy every matrix twice, which costs about as much as reading it once for each of this many rows.
constexpr int64_t rows_worth_blocks = 8;

Tensor clamp(const Tensor& index, const Sym& size) { return minimum(maximum(index, 0), size - 1); }

/// Reads only the matrices of the groups that have rows, and those where they lie.
Tensor row_by_row(const Tensor& rows, const Tensor& matrices, const Tensor& numbers) {
  return squeeze(reduce(unsqueeze(widen(rows), 2) * widen(take(matrices, 0, numbers)), {1}, "sum"), {1});
}

/// Cuts each group's rows into blocks of the mean group's size. However the rows are shared out, twice as many blocks
/// as groups hold them, so one batched matmul of known size does it all.
Tensor in_blocks(const Tensor& rows, const Tensor& matrices, const Tensor& numbers) {
  const Sym& count = rows.size(0);
  const Sym& groups = matrices.size(0);
  const Sym height = ceil_div(count, groups);
  const Tensor bounds = count_below(numbers, groups + 1);
  const Tensor starts = slice(bounds, 0, 0, groups);
  const Tensor blocks = (slice(bounds, 0, 1, groups) - starts + (height - 1)) / height;
  const Tensor block_ends = call_primitive(Prim::scan, {blocks}, {Shape{0}, std::string("sum")});
  // How far each group's rows move to start a block.
  const Tensor shifts = (block_ends - blocks) * height - starts;

  const Tensor owners = runs_of(2 * groups, block_ends);
  const Tensor sources = unsqueeze(iota(2 * groups) * height - take(shifts, 0, owners), 1) + iota(height);
  const Tensor products =
      call_primitive(Prim::matmul, {take(rows, 0, clamp(sources, count)), take(matrices, 0, owners)});
  const Sym slots = 2 * groups * height;
  return take(reshape(products, {slots, matrices.size(2)}), 0, clamp(iota(count) + take(shifts, 0, numbers), slots));
}

}  // namespace

int lower_grouped_matmul(Graph& graph) {
  const TraceScope trace(graph);
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::grouped_matmul) return nullptr;
    const Tensor rows = traced_tensor(node.operands[0]);
    const Tensor matrices = traced_tensor(node.operands[1]);
    // Either way is right for all sizes, so the example decides without a guard.
    const bool has_few_rows = rows.size(0).hint() <= rows_worth_blocks * matrices.size(0).hint();
    return (has_few_rows ? row_by_row : in_blocks)(rows, matrices, traced_tensor(node.operands[2])).node;
  });
}

}  // namespace fusee
