// Elements that may go to one place are written in row-major order, by one thread. Tasks divide the other dimensions,
// and where whole rows are scattered, the destination's memory.

#include <algorithm>

#include "graph/index_values.h"
#include "kernel/cpu/loop_nest.h"
#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"

namespace fusee::kernel {
namespace {

/// Each task that owns a share of a scatter's destination looks at every index. Rows this long repay one more.
constexpr int64_t columns_per_owner = 64;
/// From this many instructions on, an element is worth computing in a vector even if it is stored alone.
constexpr int dear_element = 16;

/// Whether neighbours along `dim` go to places that indices choose one by one.
bool scatters_along(const Emitter& out, const Node& destination, int dim) {
  if (destination.op != Prim::gather) return false;
  const Probe indices(out, destination.sizes(), [&](Evaluator& trial, const Index& index) {
    for (const Node* positions : std::span(destination.operands).subspan(1))
      if (!index_value(*positions, index)) trial.evaluate(positions, index);
  });
  return indices.depends_on(dim);
}

}  // namespace

void emit_scatter(Emitter& out, const Probe& probe, const Dims& colliding) {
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

}  // namespace fusee::kernel
