#include "kernel/fusion/store_order.h"

#include <algorithm>

#include "graph/index_values.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

bool merges_places(const Node* link) {
  for (; link->op != Prim::input; link = link->operands[0])
    if (link->op == Prim::gather || link->op == Prim::expand || link->op == Prim::window) return true;
  return false;
}

}  // namespace

const Node& destination_of(const Group& group) {
  return group.root().op == Prim::update ? *group.root().operands[1] : group.root();
}

bool may_collide(const Group& group) {
  return group.root().op == Prim::update && merges_places(&destination_of(group));
}

Dims colliding_dims(const Group& group) {
  if (!may_collide(group)) return {};
  const Node& destination = destination_of(group);
  const Index index = any_index(destination.sizes());
  Index place = index;
  int unknowns = destination.rank();
  for (const Node* link = &destination; merges_places(link); link = link->operands[0]) {
    if (link->op != Prim::gather) {
      place = source_index(*link, place);
      continue;
    }
    Index source;
    for (const Sym& size : link->operands[0]->sizes())
      source.push_back(index_value(*link->operands[source.size() + 1], place).value_or(Sym::index(-++unknowns, size)));
    place = source;
  }
  Dims dims = all_dims(destination.rank());
  std::erase_if(dims, [&](int dim) {
    return destination.sizes()[dim] == 1 ||
           std::ranges::any_of(place, [&](const Sym& position) { return (position - index[dim]).is_constant(); });
  });
  return dims;
}

Dims order_in_memory(const Node& destination) {
  if (destination.op == Prim::copy) return dims_by_stride(strides_of(destination));
  const Index origin(destination.rank());
  Shape strides;
  for (int dim = 0; dim < destination.rank(); ++dim) {
    Index neighbour = origin;
    neighbour[dim] = 1;
    strides.push_back(std::abs((locate(&destination, neighbour).offset - locate(&destination, origin).offset).hint()));
  }
  return dims_by_stride(strides);
}

bool resamples(const Node& gather) {
  std::vector<const Node*> from_data(gather.operands.begin() + 1, gather.operands.end());
  std::erase_if(from_data,
                [&](const Node* index) { return index_value(*index, every_position(gather.sizes())).has_value(); });
  return from_data.size() == 1 && product(viewed(from_data[0])->sizes()).hint() < product(gather.sizes()).hint();
}

bool gathers_along(const Group& group, int dim) {
  const Shape& sizes = group.root().sizes();
  return std::ranges::any_of(group.graph.nodes, [&](const auto& node) {
    return node->op == Prim::gather && node->sizes() == sizes &&
           std::ranges::any_of(std::span(node->operands).subspan(1), [&](const Node* index) {
             return !is_constant_along(index, dim) && !index_value(*index, every_position(sizes));
           });
  });
}

std::optional<size_t> loop_to_turn(const Evaluator& out, const Nest& nest, int64_t shortest) {
  const Node& root = out.group.root();
  const auto is_long = [&](size_t level) { return !proves_at_most(nest.extents[level], shortest - 1); };
  if (root.op != Prim::copy || nest.loops.size() < 2 || !is_long(nest.loops.size() - 1)) return std::nullopt;
  const Probe reads(out, root.sizes(),
                    [&](Evaluator& trial, const Index& index) { trial.evaluate(root.operands[0], index); });
  const auto is_contiguous_along = [&](int dim) {
    return reads.is_contiguous_along(dim) && (out.for_gpu || !gathers_along(out.group, dim));
  };
  if (is_contiguous_along(nest.loops.back().back())) return std::nullopt;
  for (size_t level = nest.loops.size() - 1; level-- > 0;)
    if (is_long(level) && is_contiguous_along(nest.loops[level].back()) && reads.depends_on(nest.loops[level].back()))
      return level;
  return std::nullopt;
}

}  // namespace fusee::kernel
