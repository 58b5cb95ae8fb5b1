#include <algorithm>

#include "kernel/cpu/gemm/tiles.h"
#include "kernel/cpu/templates.h"
#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"

namespace fusee::kernel {
namespace {

/// Fewer elements make a task when each costs more.
int64_t task_length(const Group& group) {
  int cost = 0;
  for (const auto& node : group.graph.nodes) cost += node->traits().cost;
  return pick_task_length(group, elements_per_task / (cost < 16 ? 1 : cost < 64 ? 2 : 16));
}

/// Computes square blocks along one loop, and writes them along the innermost.
void emit_turning_copy(Emitter& out, const Nest& nest, size_t read_level) {
  constexpr int64_t side = 64;
  const Node& root = out.group.root();
  Shape grid = nest.extents;
  for (size_t level : {read_level, grid.size() - 1}) grid[level] = ceil_div(grid[level], side);
  Index counters = out.task_in(grid);
  const Range read = piece(counters[read_level], side, nest.extents[read_level]);
  const Range written = piece(counters.back(), side, nest.extents.back());
  const auto index_at = [&](const Sym& along_reads, const Sym& along_writes) {
    counters[read_level] = along_reads;
    counters.back() = along_writes;
    Index index(root.rank());
    nest.place(counters, root.sizes(), index);
    return index;
  };
  const int lanes = out.target.lanes(root.type.dtype);
  const Buffer block = out.scratch(root.type.dtype, side * side);
  const Buffer turned = out.scratch(root.type.dtype, side * side);
  out.loop(written, [&](const Sym& row) {
    out.vector_loop(read, lanes, [&](const Sym& column) {
      out.write(block, (row - written.begin) * side + column - read.begin,
                out.evaluate(root.operands[0], index_at(column, row)));
    });
  });
  transpose(out, {block, 0, side}, {turned, 0, side}, written.size(), read.size());
  out.loop(read, [&](const Sym& row) {
    out.vector_loop(written, lanes, [&](const Sym& column) {
      out.write(out.buffer_of(&root), offset_of(index_at(row, column), strides_of(root)),
                out.read(turned, (row - read.begin) * side + column - written.begin));
    });
  });
}

}  // namespace

void emit_loop_nest(Emitter& out) {
  const Node& destination = destination_of(out.group);
  const Shape& sizes = destination.sizes();
  // Elements that may go to one place are written in row-major order, by one thread.
  const bool serial = may_collide(out.group);
  const Probe probe(out, sizes, [](Evaluator& trial, const Index& index) { trial.store_root(index); });
  Nest nest = probe.nest(serial ? all_dims(destination.rank()) : order_in_memory(destination));

  if (byte_size(destination.type.dtype) >= 4)
    if (const std::optional<size_t> level = loop_to_turn(out, nest, 8)) return emit_turning_copy(out, nest, *level);

  // A very short innermost dimension would leave most lanes idle.
  const int lanes = out.target.lanes();
  const size_t last = nest.loops.size() - 1;
  if (!serial && last > 0 && proves_at_most(nest.extents[last], 3) && nest.extents[last - 1].hint() >= lanes) {
    std::swap(nest.loops[last], nest.loops[last - 1]);
    std::swap(nest.extents[last], nest.extents[last - 1]);
  }

  const Shape outer(nest.extents.begin(), nest.extents.end() - 1);
  const Sym& length = nest.extents.back();
  Range rows = whole(product(outer));
  Range columns = whole(length);
  if (!serial) {
    const int64_t per_task = task_length(out.group);
    const Sym rows_per_task = max(per_task / max(length, lanes), 1);
    const Index task = out.task_in({ceil_div(rows.extent, rows_per_task), ceil_div(length, per_task)});
    rows = piece(task[0], rows_per_task, rows.extent);
    columns = piece(task[1], per_task, length);
  }
  out.loop(rows, [&](const Sym& row) {
    out.vector_loop(columns, lanes, [&](const Sym& column) {
      Index counters = unflatten(row, outer);
      counters.push_back(column);
      Index index(sizes.size());
      nest.place(counters, sizes, index);
      out.store_root(index);
    });
  });
}

}  // namespace fusee::kernel
