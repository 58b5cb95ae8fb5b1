// A task takes its share of each part's rows, and the lanes run along a row.
#include <algorithm>

#include "kernel/row_parts.h"
#include "kernel/row_statistics.h"
#include "kernel/templates.h"

namespace fusee::kernel {
namespace {

void emit_level(Emitter& out, const RowPart& part, const RowLevel& level, const Index& place) {
  const int lanes = out.target.lanes();
  for (const Node* node : level.statistics) {
    const RowStatistic statistic{*node};
    const Sym& length = node->operands[0]->sizes().back();
    // Two vectors at a time hide the latency of adding to one.
    const int width = length.constant() >= 8 * lanes ? 2 * lanes : lanes;
    const Variable partial(splat(statistic.identity(out), width));
    out.vector_loop(whole(length), width, [&](const Sym& position) {
      const Value term = statistic.term(out.evaluate(node->operands[0], part.index_of(*node, place, position)));
      partial.set(out.if_active(statistic.combine(partial.get(), term), partial.get()));
    });
    Value total = partial.get();
    while (total.lanes() > 1) total = statistic.combine(half_of(total, 0), half_of(total, 1));
    out.statistics[node] = statistic.finish(total);
  }
  for (const RowOutput& output : level.outputs)
    out.vector_loop(whole(output.length), lanes, [&](const Sym& position) {
      out.store_output(*output.root, part.index_of(output, place, position));
    });
}

bool scatters(const RowPart& part) {
  return std::ranges::any_of(part.per_row.outputs, [](const RowOutput& output) {
    return output.root->op == Prim::update && output.root->operands[1]->op == Prim::gather;
  });
}

}  // namespace

void emit_fused_rows(Emitter& out) {
  const std::vector<RowPart> parts = *row_parts(out.group);
  Sym elements = 0;
  for (const RowPart& part : parts)
    elements =
        elements + part.rows * max(RowPart::length_of(part.per_row), part.groups * RowPart::length_of(part.per_group));
  const Sym tasks = ceil_div(elements, elements_per_task / 2);
  const Sym task = out.task_in({tasks})[0];
  int64_t scattering_parts = 0;
  for (const RowPart& part : parts) {
    const auto emit_rows = [&](const Range& rows) {
      out.loop(rows, [&](const Sym& row) {
        emit_level(out, part, part.per_row, {row});
        if (!part.per_group.statistics.empty())
          out.loop(whole(part.groups), [&](const Sym& group) { emit_level(out, part, part.per_group, {row, group}); });
      });
    };
    if (!scatters(part)) {
      emit_rows({task * part.rows / tasks, (task + 1) * part.rows / tasks, part.rows});
      continue;
    }
    // Rows that may go to one place are written in order, by one thread. They take the two ends of the tasks in turn.
    const Sym owner = scattering_parts++ % 2 == 0 ? 0 : tasks - 1;
    out.branch(equal(out.value_of(task), out.value_of(owner)), [&] { emit_rows(whole(part.rows)); });
  }
}

}  // namespace fusee::kernel
