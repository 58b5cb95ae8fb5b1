// A task takes its share of each part's rows, and the lanes run along a row.
#include <algorithm>

#include "kernel/cpu/templates.h"
#include "kernel/fusion/row_parts.h"
#include "kernel/fusion/row_statistics.h"

namespace fusee::kernel {
namespace {

/// Above this many instructions, a value is cheaper to keep in level 1 than to work out again.
constexpr int worth_keeping = 16;

int cost_of(const Node* node, std::unordered_set<const Node*>& seen) {
  if (!seen.insert(node).second || !(node->is(Family::elementwise) || node->is(Family::view))) return 0;
  int cost = node->traits().cost;
  for (const Node* operand : node->operands) cost += cost_of(operand, seen);
  return cost;
}

/// A costly value that a statistic's pass works out, and that an output needs too, as with SiLU before a scale.
struct Kept {
  const Node* statistic = nullptr;
  const Node* node = nullptr;
  Buffer memory;

  Index index(const RowPart& part, const Index& place, const Sym& position) const {
    Index result = part.index_of(*statistic, place, position);
    for (const Node* user = statistic->operands[0]; user != node; user = user->operands[0])
      if (user->is(Family::view)) result = source_index(*user, result);
    return result;
  }
};

std::optional<Kept> choose_kept(Emitter& out, const Node* statistic) {
  const Users users = users_of(out.group.graph);
  const Node* node = statistic->operands[0];
  while (statistic->op == Prim::reduce && users.at(node).size() == 1 && node->operands.size() == 1 &&
         (node->is(Family::elementwise) || node->is(Family::view)))
    node = node->operands[0];
  while (node->is(Family::view)) node = node->operands[0];
  std::unordered_set<const Node*> seen;
  if (node->type.dtype != DType::f32 || cost_of(node, seen) <= worth_keeping) return std::nullopt;
  return Kept{statistic, node, out.scratch(DType::f32, statistic->operands[0]->sizes().back())};
}

void emit_level(Emitter& out, const RowPart& part, const RowLevel& level, const Index& place) {
  const int lanes = out.target.lanes();
  std::vector<Kept> all_kept;
  for (const Node* node : level.statistics) {
    const RowStatistic statistic{*node};
    const Sym& length = node->operands[0]->sizes().back();
    const std::optional<Kept> kept = level.outputs.empty() ? std::nullopt : choose_kept(out, node);
    // Two vectors at a time hide the latency of adding to one.
    const int width = length.constant() >= 8 * lanes ? 2 * lanes : lanes;
    const Variable partial(splat(statistic.identity(out), width));
    out.vector_loop(whole(length), width, [&](const Sym& position) {
      if (kept) {
        const Index index = kept->index(part, place, position);
        const Value value = out.evaluate(kept->node, index);
        out.write(kept->memory, position, value);
        out.given = {{kept->node, index, value}};
      }
      const Value term = statistic.term(out.evaluate(node->operands[0], part.index_of(*node, place, position)));
      partial.set(out.if_active(statistic.combine(partial.get(), term), partial.get()));
      out.given.clear();
    });
    Value total = partial.get();
    while (total.lanes() > 1) total = statistic.combine(half_of(total, 0), half_of(total, 1));
    out.statistics[node] = statistic.finish(total);
    if (kept) all_kept.push_back(*kept);
  }
  for (const RowOutput& output : level.outputs)
    out.vector_loop(whole(output.length), lanes, [&](const Sym& position) {
      for (const Kept& kept : all_kept)
        if (output.length == kept.statistic->operands[0]->sizes().back())
          out.given.push_back({kept.node, kept.index(part, place, position), out.read(kept.memory, position)});
      out.store_output(*output.root, part.index_of(output, place, position));
      out.given.clear();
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
  const Sym tasks = ceil_div(elements, pick_task_length(out.group, elements_per_task / 2));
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
