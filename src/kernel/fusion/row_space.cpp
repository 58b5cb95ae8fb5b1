#include "kernel/fusion/row_space.h"

#include <algorithm>
#include <cmath>

namespace fusee::kernel {

RowSpace::RowSpace(const Group& group, const Target& target)
    : anchor(*group.anchor),
      operand(anchor.operands[0]),
      sizes(operand->sizes()),
      dims(anchor.dims()),
      dtype(operand->type.dtype),
      length(product(pick(sizes, dims))) {
  const Probe probe(group, target, sizes, [&](Evaluator& trial, Index index) {
    trial.evaluate(operand, index);
    if (anchor.type.dtype == DType::i64) trial.value_of(position_in_row(anchor, index));
    if (anchor.op == Prim::reduce)
      for (int dim : dims) index[dim] = 0;
    trial.store_anchor(index, trial.number(0, anchor.type.dtype));
  });
  Dims inside;
  Dims outside;
  for (int dim : anchor.memory_order()) {
    (contains(dims, dim) ? inside : outside).push_back(dim);
    if (sizes[dim] != 1) lies_along_rows = contains(dims, dim);
  }
  // The layout follows one operand, but the others or the result may leave only another dimension without gathers.
  if ((!lies_along_rows || proves_at_most(length, widest_loaded_step)) && !target.is_gpu()) {
    const auto needs_no_gather = [&](int dim) { return probe.steps_at_most(dim, widest_loaded_step); };
    const auto suits = [&](int dim) { return sizes[dim].hint() >= target.lanes() && needs_no_gather(dim); };
    std::erase_if(outside, [&](int dim) { return sizes[dim] == 1; });
    if (const auto found = std::ranges::find_if(outside, suits);
        found != outside.end() && !needs_no_gather(outside.back()))
      std::rotate(found, found + 1, outside.end());
  }
  within = probe.nest(inside);
  across = probe.nest(outside);
  is_contiguous_across = !across.loops.back().empty() && probe.is_contiguous_along(across.loops.back().back());
}

Index RowSpace::index_at(const Sym& row, const Sym& position) const {
  Index index(sizes.size());
  across.place(unflatten(row, across.extents), sizes, index);
  within.place(unflatten(position, within.extents), sizes, index);
  return index;
}

Sym position_in_row(const Node& reduce, const Index& index) {
  return offset_of(pick(index, reduce.dims()), contiguous_strides(pick(reduce.operands[0]->sizes(), reduce.dims())));
}

Value extreme_of(Builder& out, DType dtype, bool highest) {
  if (is_float(dtype)) return out.number(highest ? INFINITY : -INFINITY, dtype);
  return out.integer(highest ? highest_integer(dtype) : lowest_integer(dtype), dtype);
}

DType sort_key_type(DType dtype) { return byte_size(dtype) == 8 ? DType::i64 : DType::i32; }

Value sort_key(Value x, bool descending) {
  const DType type = sort_key_type(x.dtype());
  Value key = is_float(x.dtype()) ? bitcast(x, type) : cast(x, type);
  if (is_float(x.dtype())) {
    const Value highest = extreme_of(*x.builder, type, true);
    const Value magnitude = key & highest;
    key = select(is_nan(x), highest, select(key < key.like(0), arithmetic(Prim::neg, magnitude), magnitude));
  }
  return descending ? key ^ key.like(-1) : key;
}

}  // namespace fusee::kernel
