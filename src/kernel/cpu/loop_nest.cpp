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

/// Works in square blocks of the innermost loop and the one along which the turned values are contiguous.
void emit_turning_copy(Emitter& out, const Nest& nest, const Turns& turns) {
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

/// Whether a copy joins parts along its innermost loop that are worth a loop each, since their vectors would straddle.
bool joins_short_rows(const Emitter& out, const Nest& nest) {
  constexpr size_t most_parts = 4;
  const Node& root = out.group.root();
  const Node& concat = *root.operands[0];
  return root.op == Prim::copy && concat.op == Prim::concat && concat.operands.size() <= most_parts &&
         nest.loops.back() == Dims{concat.dim()} && proves_at_most(nest.extents.back(), elements_per_task / 8);
}

/// No vector then computes two parts, under masks.
void emit_parts_in_turn(Emitter& out, const Nest& nest) {
  const Node& root = out.group.root();
  const Node& concat = *root.operands[0];
  const Shape outer(nest.extents.begin(), nest.extents.end() - 1);
  const Sym per_task = max(task_length(out.group) / max(nest.extents.back(), 1), 1);
  out.loop(piece(out.task_in({ceil_div(product(outer), per_task)})[0], per_task, product(outer)), [&](const Sym& row) {
    Sym start = 0;
    for (const Node* part : concat.operands) {
      const auto index_at = [&](const Sym& column) {
        return placed(nest, unflatten(row, outer), {column}, root.sizes());
      };
      out.vector_loop(whole(part->sizes()[concat.dim()]), out.target.lanes(), [&](const Sym& column) {
        out.write(out.buffer_of(&root), offset_of(index_at(start + column), root.strides()),
                  out.evaluate(part, index_at(column)));
      });
      start = start + part->sizes()[concat.dim()];
    }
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

/// Walks down a few rows for each vector of columns, so that what a gather works out from its indices serves them all.
void emit_resampling_copy(Emitter& out, const Nest& nest) {
  constexpr int64_t rows_at_once = 8;
  const Shape outer(nest.extents.begin(), nest.extents.end() - 1);
  const Sym& length = nest.extents.back();
  const int64_t width = std::max<int64_t>(task_length(out.group) / 2, out.target.lanes());
  const Index task = out.task_in({ceil_div(product(outer), rows_at_once), ceil_div(length, width)});
  out.vector_loop(piece(task[1], width, length), out.target.lanes(), [&](const Sym& column) {
    out.loop(piece(task[0], rows_at_once, product(outer)), [&](const Sym& row) {
      out.store_root(placed(nest, unflatten(row, outer), {column}, out.group.root().sizes()));
    });
  });
}

/// Whether all rows gather the same columns.
bool resamples_rows(const Group& group, const Nest& nest) {
  const auto gathers = [&](const Dims& dims) { return !dims.empty() && gathers_along(group, dims.back()); };
  return group.root().op == Prim::copy && nest.loops.size() > 1 && gathers(nest.loops.back()) &&
         !gathers(nest.loops.end()[-2]) && std::ranges::all_of(group.graph.nodes, [](const auto& node) {
           return node->op != Prim::gather || resamples(*node);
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
  if (const Turns turns = choose_turns(out, nest); !turns.reads.empty()) return emit_turning_copy(out, nest, turns);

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
  if (resamples_rows(out.group, nest)) return emit_resampling_copy(out, nest);
  if (nest.extents.back().hint() > lanes && joins_short_rows(out, nest)) return emit_parts_in_turn(out, nest);
  for_each_row(out, nest.extents, task_length(out.group), [&](const Index& row, const Range& columns) {
    out.vector_loop(columns, lanes, [&](const Sym& column) { out.store_root(placed(nest, row, {column}, sizes)); });
  });
}

}  // namespace fusee::kernel
