#include <algorithm>

#include "kernel/placement.h"
#include "kernel/templates.h"
#include "kernel/tiles.h"

namespace fusee::kernel {
namespace {

/// Whether two elements may go to one place. Then they are written in row-major order, by one thread.
bool may_collide(const Node& root) {
  if (root.op != Prim::update) return false;
  for (const Node* link = root.operands[1]; link->op != Prim::input; link = link->operands[0])
    if (link->op == Prim::gather || link->op == Prim::expand || link->op == Prim::window) return true;
  return false;
}

Dims order_in_memory(const Node* destination) {
  if (destination->op == Prim::copy) return dims_by_stride(strides_of(*destination));
  const Index origin(destination->rank());
  Shape strides;
  for (int dim = 0; dim < destination->rank(); ++dim) {
    Index neighbour = origin;
    neighbour[dim] = 1;
    strides.push_back(std::abs((locate(destination, neighbour).offset - locate(destination, origin).offset).hint()));
  }
  return dims_by_stride(strides);
}

/// Fewer elements make a task when each costs more.
int64_t task_length(const Group& group) {
  int cost = 0;
  for (const auto& node : group.graph.nodes) cost += node->traits().cost;
  return elements_per_task / (cost < 16 ? 1 : cost < 64 ? 2 : 16);
}

/// The loop along which a copy's operand is contiguous, if that is not the innermost one, along which it is written.
std::optional<size_t> loop_to_turn(const Emitter& out, const Nest& nest) {
  const Node& root = out.group.root();
  const auto is_long = [&](size_t level) { return !proves_at_most(nest.extents[level], 7); };
  if (root.op != Prim::copy || byte_size(root.type.dtype) < 4 || nest.loops.size() < 2 ||
      !is_long(nest.loops.size() - 1))
    return std::nullopt;
  const Probe reads(out, root.sizes(),
                    [&](Emitter& trial, const Index& index) { trial.evaluate(root.operands[0], index); });
  if (reads.is_contiguous_along(nest.loops.back().back())) return std::nullopt;
  for (size_t level = nest.loops.size() - 1; level-- > 0;)
    if (is_long(level) && reads.is_contiguous_along(nest.loops[level].back()) &&
        reads.depends_on(nest.loops[level].back()))
      return level;
  return std::nullopt;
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
  const Node& root = out.group.root();
  const Node* destination = root.op == Prim::update ? root.operands[1] : &root;
  const Shape& sizes = destination->sizes();
  const bool serial = may_collide(root);
  const Probe probe(out, sizes, [](Emitter& trial, const Index& index) { trial.store_root(index); });
  Nest nest = probe.nest(serial ? all_dims(destination->rank()) : order_in_memory(destination));

  if (const std::optional<size_t> level = loop_to_turn(out, nest)) return emit_turning_copy(out, nest, *level);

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
