// Reductions, scans, norms and softmax, alone or fused: see `row_parts.h`. A team of threads takes a row, and smaller
// teams within it take the row's groups. Every block goes through all parts.

#include "kernel/gpu/row_team.h"
#include "kernel/gpu/templates.h"

namespace fusee::kernel::simt {
namespace {

class Rows : public Block {
 public:
  /// There is a schedule for each part.
  Rows(const Group& group, const Target& target, const std::vector<RowPart>& parts,
       const std::vector<RowSchedule>& schedules, bool saves_parts)
      : Block(group, target, schedules[0].threads), split_{saves_parts} {
    Sym blocks = 0;
    for (const RowSchedule& schedule : schedules)
      blocks = max(blocks, ceil_div(schedule.teams, threads / schedule.team));
    const bool takes_part = schedules[0].parts > 1 && (saves_parts || group.anchor->op == Prim::scan);
    const Index block = block_in({takes_part ? schedules[0].parts : 1, blocks});
    if (takes_part) split_.part = block[0];
    for (size_t i = 0; i < parts.size(); ++i) emit_part(parts[i], schedules[i], block[1]);
  }

 private:
  void emit_part(const RowPart& part, const RowSchedule& schedule, const Sym& block) {
    const int size = schedule.team;
    const int teams = threads / size;
    const Index thread = thread_in(schedule.along ? Shape{teams, size} : Shape{size, teams});
    const Sym number = block * teams + bind(position_of(thread[schedule.along ? 0 : 1]), teams);
    Team team{size, bind(position_of(thread[schedule.along ? 1 : 0]), size), clamped(number, schedule.teams)};
    if (!proves_at_most(number + 1, schedule.teams)) team.stores = is_less(number, schedule.teams);
    emit_level(part, part.per_row, schedule, team);
    if (part.per_group.statistics.empty()) return;
    const int inner = fused_team(part.per_group.length(), size);
    loop(whole(ceil_div(part.groups, size / inner)), [&](const Sym& turn) {
      const Sym own = turn * (size / inner) + team.member / inner;
      const Value exists = is_less(own, part.groups);
      emit_level(part, part.per_group, schedule,
                 {inner, team.member % inner, team.row, clamped(own, part.groups),
                  team.stores ? *team.stores & exists : exists});
      if (inner > (gpu.has_warps ? warp_size : 1)) barrier();
    });
  }

  void emit_level(const RowPart& part, const RowLevel& level, const RowSchedule& of_part, const Team& team) {
    for (const RowLoops& loops : level.statistics) {
      const bool is_anchor = loops.node == group.anchor;
      const RowSchedule schedule = is_anchor ? of_part : schedule_fused_pass(loops, team.size, threads);
      RowTeam row(*this, part, loops, schedule, team, split_);
      if (loops.node->op == Prim::scan) return scan(row);
      statistics[loops.node] = compute_statistic(*this, *loops.node, row);
      if (is_anchor && !split_.saves_parts) row.store_results(statistics[loops.node]);
    }
    for (const RowLoops& output : level.outputs) emit_output(output, team);
  }

  void emit_output(const RowLoops& output, const Team& team) {
    const Node& root = *output.node;
    const Index place = team.group ? Index{team.row, *team.group} : Index{team.row};
    Value stores = team.stores.value_or(integer(1, DType::boolean));
    if (gpu.orders_scatters && root.op == Prim::update && root.operands[1]->op == Prim::gather)
      stores = stores & !is_overwritten(team, root, output.index_at(place, {0}));
    const RowSchedule pass = schedule_fused_pass(output, team.size, threads);
    when(stores, [&] {
      share_out(team, pass.positions, [&](const Sym& number) {
        one_vector(number, whole(output.length()), pass.lanes,
                   [&](const Sym& position) { store_output(root, output.index_at(place, {position})); });
      });
    });
  }

  /// Calls `body` with each of this member's numbers below `count`.
  void share_out(const Team& team, const Sym& count, Body body) {
    loop(whole(ceil_div(count, team.size)),
         [&](const Sym& turn) { within(turn * team.size + team.member, count, body); });
  }

  Value destination_of_row(const Node& update, Index index) {
    Value place;
    index.back() = 0;
    at_destination(update, index, [&](const Buffer&, const Sym& offset) { place = value_of(offset); });
    return place;
  }

  /// Whether a later row goes to the same place, and so must win.
  Value is_overwritten(const Team& team, const Node& update, const Index& index) {
    Shape rows = update.operands[1]->sizes();
    rows.back() = 1;
    const Value own = destination_of_row(update, index);
    const Sym number = offset_of(index, contiguous_strides(rows));
    const Running found({integer(0, DType::i32)}, 1);
    share_out(team, product(rows), [&](const Sym& other) {
      const Value wins = is_less(number, other) & equal(destination_of_row(update, unflatten(other, rows)), own);
      found.set({found.get()[0] | cast(wins, DType::i32)});
    });
    const Value count = fold_team(*this, sums(*this, DType::i32), found.get(), team.size, 1).total[0];
    return count.like(0) < count;
  }

  Split split_;
};

}  // namespace

Kernels generate_rows(const Group& group, const Target& target) {
  const std::vector<RowPart> parts = row_parts(group, target);
  std::vector<RowSchedule> schedules;
  for (const RowPart& part : parts) schedules.push_back(schedule_rows(part, group, target));
  Kernels kernels;
  if (schedules[0].parts > 1) kernels.push_back(Rows(group, target, parts, schedules, true).finish());
  kernels.push_back(Rows(group, target, parts, schedules, false).finish());
  kernels.back().resident_blocks = schedules[0].resident_blocks;
  return kernels;
}

}  // namespace fusee::kernel::simt
