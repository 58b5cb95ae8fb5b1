#include <algorithm>
#include <numeric>

#include "graph/index_values.h"
#include "kernel/cpu/templates.h"
#include "kernel/cpu/transpose.h"
#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"

namespace fusee::kernel {
namespace {

/// Each task that owns a share of a scatter's destination looks at every index. Rows this long repay one more.
constexpr int64_t columns_per_owner = 64;
constexpr int64_t most_interleaved = 4;
/// From this many instructions on, an element is worth computing in a vector even if it is stored alone.
constexpr int dear_element = 16;

int cost_of(const Group& group) {
  int cost = 0;
  for (const auto& node : group.graph.nodes) cost += node->traits().cost;
  return cost;
}

/// Fewer elements make a task when each costs more.
int64_t task_length(const Group& group) {
  const int cost = cost_of(group);
  return pick_task_length(group, elements_per_task / (cost < 16 ? 1 : cost < 64 ? 2 : 4));
}

/// Runs `body` for this task's share of a nest whose last loop is the columns, and the others the rows.
void for_each_row(Emitter& out, const Shape& extents, int64_t per_task,
                  FunctionRef<void(const Index& row, const Range& columns)> body) {
  const Shape outer(extents.begin(), extents.end() - 1);
  const Sym& length = extents.back();
  const int lanes = out.target.lanes();
  const Sym rows_per_task = max(per_task / max(length, lanes), 1);
  const Sym width = round_up(per_task, lanes);
  const Index task = out.task_in({ceil_div(product(outer), rows_per_task), ceil_div(length, width)});
  out.loop(piece(task[0], rows_per_task, product(outer)),
           [&](const Sym& row) { body(unflatten(row, outer), piece(task[1], width, length)); });
}

Index placed(const Nest& nest, Index counters, const Index& more, const Shape& sizes, Index index = {}) {
  counters.insert(counters.end(), more.begin(), more.end());
  index.resize(sizes.size());
  nest.place(counters, sizes, index);
  return index;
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
  // Elements are turned in lanes of at least 32 bits.
  const DType dtype = root.type.dtype;
  const DType bits = !is_narrow_float(dtype) ? dtype : byte_size(dtype) == 2 ? DType::i16 : DType::u8;
  const DType carrier = byte_size(dtype) < 4 ? DType::i32 : dtype;
  const int lanes = out.target.lanes(carrier);
  const Buffer block = out.scratch(carrier, side * side);
  const Buffer turned = out.scratch(carrier, side * side);
  out.loop(written, [&](const Sym& row) {
    out.vector_loop(read, lanes, [&](const Sym& column) {
      out.write(block, (row - written.begin) * side + column - read.begin,
                cast(bitcast(out.evaluate(root.operands[0], index_at(column, row)), bits), carrier));
    });
  });
  transpose(out, {block, 0, side}, {turned, 0, side}, written.size(), read.size());
  out.loop(read, [&](const Sym& row) {
    out.vector_loop(written, lanes, [&](const Sym& column) {
      out.write(out.buffer_of(&root), offset_of(index_at(row, column), strides_of(root)),
                bitcast(cast(out.read(turned, (row - read.begin) * side + column - written.begin), bits), dtype));
    });
  });
}

/// For a very short last loop: computes a vector along the loop before it for each of its steps, and stores those
/// interleaved. `parts` is that loop's length.
void emit_interleaving_copy(Emitter& out, const Nest& nest, int parts) {
  const Node& root = out.group.root();
  const int lanes = out.target.lanes();
  std::vector<int> picks;
  std::vector<int> owners;
  for (int lane = 0; lane < lanes * parts; ++lane) {
    picks.push_back(lane % parts * lanes + lane / parts);
    owners.push_back(lane / parts);
  }
  std::vector<int> both(size_t{2} * lanes);
  std::iota(both.begin(), both.end(), 0);
  const Shape extents(nest.extents.begin(), nest.extents.end() - 1);
  for_each_row(out, extents, task_length(out.group) / parts, [&](const Index& row, const Range& columns) {
    out.vector_loop(columns, lanes, [&](const Sym& column) {
      const auto index_at = [&](int part) { return placed(nest, row, {column, part}, root.sizes()); };
      std::vector<Value> values;
      for (int part = 0; part < parts; ++part)
        values.push_back(splat(out.evaluate(root.operands[0], index_at(part)), lanes));
      values.resize(most_interleaved, values.back());
      const Value mixed = shuffle(shuffle(values[0], values[1], both), shuffle(values[2], values[3], both), picks);
      const Mask mask = out.mask() ? Mask(shuffle(*out.mask(), *out.mask(), owners)) : Mask();
      store(out.first_address(out.buffer_of(&root), offset_of(index_at(0), strides_of(root))), mixed, mask);
    });
  });
}

/// Whether neighbours along `dim` go to places that indices choose one by one.
bool scatters_along(const Emitter& out, const Node& destination, int dim) {
  if (destination.op != Prim::gather) return false;
  const Probe indices(out, destination.sizes(), [&](Evaluator& trial, const Index& index) {
    for (const Node* positions : std::span(destination.operands).subspan(1))
      if (!index_value(*positions, index)) trial.evaluate(positions, index);
  });
  return indices.depends_on(dim);
}

/// Elements that may go to one place are written in row-major order, by one thread. Tasks divide the other dimensions,
/// and where whole rows are scattered, the destination's memory.
void emit_colliding_stores(Emitter& out, const Probe& probe, const Dims& colliding) {
  const Node& destination = destination_of(out.group);
  const Shape& sizes = destination.sizes();
  Dims outer;
  Dims inner;
  for (int dim = 0; dim < destination.rank(); ++dim)
    if (!contains(colliding, dim) && sizes[dim] != 1) (dim < colliding.back() ? outer : inner).push_back(dim);
  const Nest rows = probe.nest(outer);
  const Nest serial = probe.nest(colliding);
  const Nest columns = probe.nest(inner);
  const Sym width = product(columns.extents);
  const Sym per_row = product(serial.extents) * width;
  const auto is_scattered = [&](int dim) { return scatters_along(out, destination, dim); };
  const bool moves_rows = destination.op == Prim::gather && destination.operands[0]->op == Prim::input &&
                          !inner.empty() && std::ranges::none_of(inner, is_scattered);
  const int64_t length = task_length(out.group);
  const Sym owners = moves_rows && outer.empty() ? max(min(width / columns_per_owner, per_row / length), 1) : 1;
  const Sym per_task = max(length / max(per_row, 1), 1);
  const Index task = out.task_in({ceil_div(product(rows.extents), per_task), owners});

  const auto walk = [&](const Nest& nest, const Index& start, int lanes, FunctionRef<void(const Index&)> body) {
    const Shape before(nest.extents.begin(), nest.extents.end() - 1);
    out.loop(whole(product(before)), [&](const Sym& step) {
      out.vector_loop(whole(nest.extents.back()), lanes,
                      [&](const Sym& last) { body(placed(nest, unflatten(step, before), {last}, sizes, start)); });
    });
  };
  const auto store = [&](const Index& index) { out.store_root(index); };
  const auto store_row = [&](const Index& first) {
    if (owners == 1) return walk(columns, first, out.target.lanes(), store);
    out.at_destination(first, [&](const Buffer&, const Sym& offset) {
      const Sym share = ceil_div(span_of(out.group.root().sizes(), strides_of(out.group.root())), owners);
      out.branch(out.is_less(task[1] * share - 1, offset) & out.is_less(offset, (task[1] + 1) * share),
                 [&] { walk(columns, first, out.target.lanes(), store); });
    });
  };
  out.loop(piece(task[0], per_task, product(rows.extents)), [&](const Sym& row) {
    const Index start = placed(rows, unflatten(row, rows.extents), {}, sizes);
    if (!inner.empty()) return walk(serial, start, 1, store_row);
    const bool is_scalar = cost_of(out.group) < dear_element && is_scattered(colliding.back());
    walk(serial, start, is_scalar ? 1 : out.target.lanes(), store);
  });
}

}  // namespace

void emit_loop_nest(Emitter& out) {
  const Node& destination = destination_of(out.group);
  const Shape& sizes = destination.sizes();
  const Probe probe(out, sizes, [](Evaluator& trial, const Index& index) { trial.store_root(index); });
  if (const Dims colliding = colliding_dims(out.group); !colliding.empty())
    return emit_colliding_stores(out, probe, colliding);
  Nest nest = probe.nest(may_collide(out.group) ? all_dims(destination.rank()) : order_in_memory(destination));
  if (const std::optional<size_t> level = loop_to_turn(out, nest, 8)) return emit_turning_copy(out, nest, *level);

  // A very short innermost dimension would leave most lanes idle.
  const int lanes = out.target.lanes();
  const size_t last = nest.loops.size() - 1;
  if (last > 0 && proves_at_most(nest.extents[last], most_interleaved) && nest.extents[last - 1].hint() >= lanes) {
    const Sym parts = nest.extents[last];
    if (destination.op == Prim::copy && parts.is_constant() && parts != 0 &&
        destination.strides()[nest.loops[last].back()] == 1 &&
        destination.strides()[nest.loops[last - 1].back()] == parts)
      return emit_interleaving_copy(out, nest, static_cast<int>(parts.constant()));
    if (proves_at_most(parts, 3)) {
      std::swap(nest.loops[last], nest.loops[last - 1]);
      std::swap(nest.extents[last], nest.extents[last - 1]);
    }
  }
  for_each_row(out, nest.extents, task_length(out.group), [&](const Index& row, const Range& columns) {
    out.vector_loop(columns, lanes, [&](const Sym& column) { out.store_root(placed(nest, row, {column}, sizes)); });
  });
}

}  // namespace fusee::kernel
