// A team of threads takes a row, and smaller teams within it take the row's groups. Every block goes through all parts.
// Threads past the end of the rows repeat the last one and store nothing, so that all reach every barrier.
#include <bit>

#include "kernel/fusion/row_parts.h"
#include "kernel/fusion/row_statistics.h"
#include "kernel/gpu/fold.h"
#include "kernel/gpu/templates.h"

namespace fusee::kernel::simt {
namespace {

constexpr int vector_lanes = 4;

struct Team {
  int size = 1;
  Sym member;
  Index place;
  /// Whether the place is its own, and no repeat.
  Value stores;
};

int team_for(const Sym& length, int most) {
  const auto vectors = static_cast<uint64_t>(ceil_div(length, vector_lanes).hint());
  return static_cast<int>(std::min<uint64_t>(std::bit_ceil(vectors), most));
}

class FusedRows : public Block {
 public:
  FusedRows(const Group& group, const Target& target) : Block(group, target, usual_threads(target)) {}

  Kernel build() {
    const std::vector<RowPart> parts = *row_parts(group);
    Sym blocks = 0;
    for (const RowPart& part : parts) blocks = max(blocks, ceil_div(part.rows, threads / row_team(part)));
    const Sym block = block_in({blocks})[0];
    for (const RowPart& part : parts) emit_part(part, block);
    return finish();
  }

 private:
  int row_team(const RowPart& part) const {
    return team_for(max(RowPart::length_of(part.per_row), part.groups * RowPart::length_of(part.per_group)), threads);
  }

  void emit_part(const RowPart& part, const Sym& block) {
    const int size = row_team(part);
    const Index thread = thread_in({threads / size, size});
    const Sym number = block * (threads / size) + thread[0];
    const Team team{size, thread[1], {clamped(number, part.rows)}, is_less(number, part.rows)};
    emit_level(part, part.per_row, team);
    if (part.per_group.statistics.empty()) return;
    const int inner = team_for(RowPart::length_of(part.per_group), size);
    loop(whole(ceil_div(part.groups, size / inner)), [&](const Sym& turn) {
      const Sym group = turn * (size / inner) + team.member / inner;
      const Index place{team.place[0], clamped(group, part.groups)};
      emit_level(part, part.per_group, {inner, team.member % inner, place, team.stores & is_less(group, part.groups)});
      if (inner > (gpu.has_warps ? warp_size : 1)) barrier();
    });
  }

  /// Calls `body` with each of this member's vectors of a run.
  void share_out(const Team& team, const Sym& length, Body body) {
    const int lanes = proves_multiple(length, vector_lanes) ? vector_lanes : 1;
    loop(whole(ceil_div(length / lanes, team.size)), [&](const Sym& turn) {
      within(turn * team.size + team.member, length / lanes,
             [&](const Sym& number) { one_vector(number, whole(length), lanes, body); });
    });
  }

  Value fold(const Team& team, const Fold& how, const Sym& length, FunctionRef<Value(const Sym&)> term) {
    const Running partial(how.identity, 1);
    share_out(team, length, [&](const Sym& position) {
      partial.set(how.combine(partial.get(), fold_lanes(how, {splat(term(position), lanes())})));
    });
    return fold_team(*this, how, partial.get(), team.size, 1).total[0];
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
    loop(whole(ceil_div(product(rows), team.size)), [&](const Sym& turn) {
      within(turn * team.size + team.member, product(rows), [&](const Sym& other) {
        const Value wins = is_less(number, other) & equal(destination_of_row(update, unflatten(other, rows)), own);
        found.set({found.get()[0] | cast(wins, DType::i32)});
      });
    });
    const Value count = fold_team(*this, sums(*this, DType::i32), found.get(), team.size, 1).total[0];
    return count.like(0) < count;
  }

  void emit_level(const RowPart& part, const RowLevel& level, const Team& team) {
    for (const Node* node : level.statistics) {
      const RowStatistic statistic{*node};
      const Fold how = fold_by(statistic.identity(*this), [&](Value a, Value b) { return statistic.combine(a, b); });
      statistics[node] = statistic.finish(fold(team, how, node->operands[0]->sizes().back(), [&](const Sym& position) {
        return statistic.term(evaluate(node->operands[0], part.index_of(*node, team.place, position)));
      }));
    }
    for (const RowOutput& output : level.outputs) {
      const Node& root = *output.root;
      Value stores = team.stores;
      if (gpu.orders_scatters && root.op == Prim::update && root.operands[1]->op == Prim::gather)
        stores = stores & !is_overwritten(team, root, part.index_of(output, team.place, 0));
      when(stores, [&] {
        share_out(team, output.length,
                  [&](const Sym& position) { store_output(root, part.index_of(output, team.place, position)); });
      });
    }
  }
};

}  // namespace

Kernels generate_fused_rows(const Group& group, const Target& target) { return {FusedRows(group, target).build()}; }

}  // namespace fusee::kernel::simt
