// A copy that reads values which are contiguous along another loop than its result. A task takes a square block of
// those two loops, computes each such value into scratch memory, and transposes it there.

#include <algorithm>

#include "kernel/cpu/loop_nest.h"
#include "kernel/cpu/transpose.h"
#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"

namespace fusee::kernel {
namespace {

/// A value that a kernel reads, and the views on the way to it from the kernel's result.
struct Read {
  const Node* node;
  std::vector<const Node*> views;

  Index index_for(Index index) const {
    for (const Node* view : views) index = source_index(*view, index);
    return index;
  }
  bool operator==(const Read&) const = default;
};

Read through_views(Read read) {
  for (; read.node->is(Family::view); read.node = read.node->operands[0]) read.views.push_back(read.node);
  return read;
}

/// The values that a copy computes along the loop at `level`, where they are contiguous, and then transposes.
struct Turns {
  size_t level = 0;
  std::vector<Read> reads;
};

/// The whole result if all that it reads lies the other way, and else those of its inputs that do.
Turns choose_turns(const Emitter& out, const Nest& nest) {
  constexpr int64_t shortest = 8;
  constexpr size_t most_inputs = 4;
  const Node& root = out.group.root();
  if (root.op != Prim::copy) return {};
  std::vector<Read> reads{through_views({root.operands[0]})};
  if (const std::optional<size_t> level = loop_to_turn(out, nest, shortest)) return {*level, reads};
  Turns turns;
  if (nest.extents.back().hint() < shortest) return turns;
  const Index index = any_index(root.sizes());
  for (size_t i = 0; i < reads.size() && i < out.group.graph.nodes.size(); ++i) {
    const Read read = reads[i];
    if (read.node->is(Family::elementwise))
      for (const Node* operand : read.node->operands)
        if (Read next = through_views({operand, read.views}); std::ranges::count(reads, next) == 0)
          reads.push_back(next);
    if (read.node->op != Prim::input || turns.reads.size() == most_inputs) continue;
    const Sym offset = offset_of(read.index_for(index), read.node->strides());
    const auto step_at = [&](size_t level) { return slope(offset, index[nest.loops[level].back()]); };
    if (const std::optional<Sym> step = step_at(nest.loops.size() - 1); !step || step->hint() < shortest) continue;
    for (size_t level = 0; level + 1 < nest.loops.size(); ++level)
      if (step_at(level) == Sym(1) && nest.extents[level].hint() >= shortest &&
          (turns.reads.empty() || level == turns.level)) {
        turns.level = level;
        turns.reads.push_back(read);
        break;
      }
  }
  return turns;
}

void emit_blocks(Emitter& out, const Nest& nest, const Turns& turns) {
  constexpr int64_t side = 64;
  Shape grid = nest.extents;
  for (size_t level : {turns.level, grid.size() - 1}) grid[level] = ceil_div(grid[level], side);
  Index counters = out.task_in(grid);
  const Range rows = piece(counters[turns.level], side, nest.extents[turns.level]);
  const Range columns = piece(counters.back(), side, nest.extents.back());
  const auto index_at = [&](const Sym& row, const Sym& column) {
    counters[turns.level] = row;
    counters.back() = column;
    return placed(nest, counters, {}, out.group.root().sizes());
  };
  // Elements are turned in lanes of at least 32 bits.
  const auto bits_of = [](DType dtype) {
    return !is_narrow_float(dtype) ? dtype : byte_size(dtype) == 2 ? DType::i16 : DType::u8;
  };
  const int lanes = out.target.lanes();
  const Buffer memory = out.scratch(DType::i64, side * side);
  std::vector<Buffer> turned;
  for (const Read& read : turns.reads) {
    const DType dtype = read.node->type.dtype;
    const Buffer block{memory.base, byte_size(dtype) < 4 ? DType::i32 : dtype};
    out.loop(columns, [&](const Sym& column) {
      out.vector_loop(rows, lanes, [&](const Sym& row) {
        const Value value = out.evaluate(read.node, read.index_for(index_at(row, column)));
        out.write(block, (column - columns.begin) * side + row - rows.begin,
                  cast(bitcast(value, bits_of(dtype)), block.dtype));
      });
    });
    turned.push_back(out.scratch(block.dtype, side * side));
    transpose(out, {block, 0, side}, {turned.back(), 0, side}, columns.size(), rows.size());
  }
  out.loop(rows, [&](const Sym& row) {
    out.vector_loop(columns, lanes, [&](const Sym& column) {
      const Index index = index_at(row, column);
      for (size_t i = 0; i < turned.size(); ++i) {
        const DType dtype = turns.reads[i].node->type.dtype;
        const Value value = out.read(turned[i], (row - rows.begin) * side + column - columns.begin);
        out.given.push_back(
            {turns.reads[i].node, turns.reads[i].index_for(index), bitcast(cast(value, bits_of(dtype)), dtype)});
      }
      out.store_root(index);
      out.given.clear();
    });
  });
}

}  // namespace

bool emit_turning_copy(Emitter& out, const Nest& nest) {
  const Turns turns = choose_turns(out, nest);
  if (!turns.reads.empty()) emit_blocks(out, nest, turns);
  return !turns.reads.empty();
}

}  // namespace fusee::kernel
