// The elements are numbered in the order of the destination's memory, and each thread takes a few vectors of them.
// Where the innermost dimension is no multiple of the lanes, vectors run on into the next row, so that dense tensors
// keep their wide accesses.

#include <algorithm>

#include "core/error.h"
#include "kernel/fusion/placement.h"
#include "kernel/fusion/store_order.h"
#include "kernel/gpu/templates.h"
#include "kernel/gpu/turning_copy.h"
#include "kernel/gpu/vector_width.h"

namespace fusee::kernel::simt {
namespace {

/// A processor needs some 32 KB of loads under way, and may hold as few as 1024 threads.
constexpr int64_t bytes_under_way = 32;
constexpr int most_steps = 4;

using Load = FunctionRef<Value(const Index&)>;
using Store = FunctionRef<void(const Index&, Value)>;

Nest nest_of(const Block& out) {
  const Node& destination = destination_of(out.group);
  const Probe probe(out, destination.sizes(), [](Evaluator& trial, const Index& index) { trial.store_root(index); });
  return probe.nest(order_in_memory(destination));
}

/// How many vectors a thread loads before it stores the first.
int steps_for(const Block& out, int64_t elements, int lanes) {
  int64_t bytes = 0;
  for (const Node* input : out.group.graph.inputs())
    if (2 * product(input->sizes()).hint() > elements) bytes += lanes * byte_size(input->type.dtype);
  const int64_t waves = elements / (int64_t{out.gpu.processors} * 2048 * lanes);
  int steps = 1;
  while (bytes * steps < bytes_under_way && 2 * steps <= std::min<int64_t>(waves, most_steps)) steps *= 2;
  return steps;
}

void for_each_element(Block& out, const Nest& nest, int lanes, Load load, Store store) {
  const Shape& sizes = destination_of(out.group).sizes();
  const Sym elements = product(nest.extents);
  const Sym vectors = elements / lanes;
  const int steps = steps_for(out, elements.hint(), lanes);
  const auto index_at = [&](const Sym& position) {
    Index index(sizes.size());
    nest.place(unflatten(position, nest.extents), sizes, index);
    return index;
  };
  const auto at_vector = [&](const Sym& number, FunctionRef<void(const Index&)> body) {
    out.one_vector(number, {0, vectors * lanes, elements}, lanes,
                   [&](const Sym& position) { body(index_at(position)); });
  };

  const Sym block = out.block_in({ceil_div(elements, int64_t{out.threads} * steps * lanes)})[0];
  const Sym first = block * (out.threads * steps) + out.thread_in({out.threads})[0];
  out.within(first, vectors, [&](const Sym& number) {
    std::vector<Value> values;
    for (int step = 0; step < steps; ++step)
      at_vector(step == 0 ? number : out.clamped(first + step * out.threads, vectors),
                [&](const Index& index) { values.push_back(load(index)); });
    for (int step = 0; step < steps; ++step) {
      const auto put = [&](const Sym& own) { at_vector(own, [&](const Index& index) { store(index, values[step]); }); };
      step == 0 ? put(number) : out.within(first + step * out.threads, vectors, put);
    }
  });
  if (proves_multiple(elements, lanes)) return;
  out.when(out.is_less(first, elements % lanes), [&] {
    const Index index = index_at(out.bind(out.position_of(vectors * lanes + first), elements));
    store(index, load(index));
  });
}

int lanes_for(const Block& out, const Nest& nest) {
  const int widest = std::min(widest_lanes(out.group, out.target), out.threads);
  return lanes_to_spread(product(nest.extents), widest, out.target);
}

/// Elects the last of the elements that go to each place, and lets only that one write. The first launch stands in for
/// clearing the ballots, of which it touches only those that count.
Kernels generate_ordered_scatter(const Group& group, const Target& target) {
  enum class Stage { nominate, elect, write };
  const Node& root = group.root();
  const Shape& sizes = destination_of(group).sizes();
  Kernels kernels;
  for (const Stage stage : {Stage::nominate, Stage::elect, Stage::write}) {
    Block out(group, target, usual_threads(target));
    out.assume_at_most(product(sizes), INT32_MAX);
    const Buffer ballots = out.scratch(DType::i32, span_of(root.sizes(), strides_of(root)));
    const auto number_of = [&](const Index& index) {
      return cast(out.position_of(offset_of(index, contiguous_strides(sizes))), DType::i32);
    };
    for_each_element(out, nest_of(out), 1, number_of, [&](const Index& index, Value number) {
      out.at_destination(index, [&](const Buffer& buffer, const Sym& offset) {
        if (stage == Stage::nominate) return out.write(ballots, offset, number);
        if (stage == Stage::elect)
          return out.when(out.mask().value_or(out.integer(1, DType::boolean)),
                          [&] { out.intrinsic(Intrinsic::atomic_max, {out.address(ballots, offset), number}); });
        out.with_lanes(equal(out.read(ballots, offset), number),
                       [&] { out.write(buffer, offset, out.evaluate(root.operands[2], index)); });
      });
    });
    kernels.push_back(out.finish());
  }
  return kernels;
}

}  // namespace

Kernels generate_elementwise(const Group& group, const Target& target) {
  const Node& root = group.root();
  const bool adds = root.op == Prim::update && root.accumulates();
  require<Unsupported>(!adds || root.type.dtype != DType::f64 || target.gpu->has_64_bit_atomics,
                       "{} cannot add to float64 atomically", target.name);
  if (!adds && target.gpu->orders_scatters && !colliding_dims(group).empty())
    return generate_ordered_scatter(group, target);

  Block out(group, target, usual_threads(target));
  const Nest nest = nest_of(out);
  if (emit_turning_copy(out, nest)) return {out.finish()};
  // A warp's atomic additions are quickest when they are neighbours.
  for_each_element(
      out, nest, adds ? 1 : lanes_for(out, nest),
      [&](const Index& index) { return out.evaluate(root.operands.back(), index); },
      [&](const Index& index, Value value) {
        out.at_destination(index, [&](const Buffer& buffer, const Sym& offset) {
          adds ? out.accumulate(buffer, offset, value) : out.write(buffer, offset, value);
        });
      });
  return {out.finish()};
}

}  // namespace fusee::kernel::simt
