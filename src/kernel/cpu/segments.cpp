// Reduces runs of a matrix's rows, whose bounds are data. A task takes whole segments, and keeps a few vectors of a
// segment's result in registers while it walks down the rows.

#include <algorithm>
#include <bit>

#include "kernel/cpu/templates.h"
#include "kernel/fusion/row_statistics.h"

namespace fusee::kernel {

void emit_segment_reduce(Emitter& out) {
  constexpr int most_vectors = 4;
  const Node& anchor = *out.group.anchor;
  const Node* rows = anchor.operands[0];
  const Sym& segments = anchor.sizes()[0];
  const Sym& width = anchor.sizes()[1];
  const int lanes =
      static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(width.hint()), out.target.lanes() * most_vectors));
  const Sym per_task = max(elements_per_task * segments / max(product(rows->sizes()), 1), 1);
  const Fold how = fold_for(out, anchor.kind(), anchor.type.dtype);
  out.loop(piece(out.task_in({ceil_div(segments, per_task)})[0], per_task, segments), [&](const Sym& segment) {
    const Value begin = out.evaluate(anchor.operands[1], {segment});
    const Value end = out.evaluate(anchor.operands[1], {segment + 1});
    out.vector_loop(whole(width), lanes, [&](const Sym& column) {
      const Running total(how.identity, out.lanes());
      out.repeat(begin, end, [&](Value row) {
        total.set(how.combine(total.get(), {out.evaluate(rows, {out.bind(row, rows->sizes()[0]), column})}));
      });
      // A sum starts from +0, which shows if it has no terms.
      out.store_anchor({segment, column}, anchor.kind() == "sum" ? total.get()[0] + 0 : total.get()[0]);
    });
  });
}

}  // namespace fusee::kernel
