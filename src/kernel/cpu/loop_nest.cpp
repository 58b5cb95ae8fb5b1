// Elementwise and index work, in loops that follow the destination's memory. A task takes a few rows, or part of one.

#include "kernel/cpu/loop_nest.h"

#include <algorithm>
#include <numeric>

#include "kernel/cpu/templates.h"
#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"

namespace fusee::kernel {
namespace {

constexpr int64_t most_interleaved = 4;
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

}  // namespace

int cost_of(const Group& group) {
  int cost = 0;
  for (const auto& node : group.graph.nodes) cost += node->traits().cost;
  return cost;
}

int64_t task_length(const Group& group) {
  const int cost = cost_of(group);
  return pick_task_length(group, elements_per_task / (cost < 16 ? 1 : cost < 64 ? 2 : 4));
}

Index placed(const Nest& nest, Index counters, const Index& more, const Shape& sizes, Index index) {
  counters.insert(counters.end(), more.begin(), more.end());
  index.resize(sizes.size());
  nest.place(counters, sizes, index);
  return index;
}

void emit_loop_nest(Emitter& out) {
  const Node& destination = destination_of(out.group);
  const Shape& sizes = destination.sizes();
  const Probe probe(out, sizes, [](Evaluator& trial, const Index& index) { trial.store_root(index); });
  if (const Dims colliding = colliding_dims(out.group); !colliding.empty()) return emit_scatter(out, probe, colliding);
  Nest nest = probe.nest(may_collide(out.group) ? all_dims(destination.rank()) : order_in_memory(destination));
  if (emit_turning_copy(out, nest)) return;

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
