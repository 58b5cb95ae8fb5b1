// Operators whose results share their operand's storage. Each is a chain of views and gathers along operand 0, which
// Functionalize replays and inverts.

#include <algorithm>

#include "dispatch/alias.h"
#include "dispatch/complex_tensors.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/shapes.h"
#include "ops/unrolling.h"

namespace fusee {
namespace {

Tensor same(const Tensor& x) { return x; }

Tensor view(const Tensor& x, Shape sizes) {
  const auto unknown = std::ranges::find_if(sizes, [](const Sym& size) { return !is_at_most(0, size); });
  if (unknown != sizes.end()) {
    *unknown = 1;
    *unknown = x.numel() / product(sizes);
  }
  return reshape(x, sizes);
}

Tensor expand(const Tensor& x, Shape sizes) {
  for (int dim = 1; dim <= std::min<int64_t>(x.rank(), std::ssize(sizes)); ++dim)
    if (Sym& size = sizes[sizes.size() - dim]; !is_at_most(0, size)) size = x.size(-dim);
  return broadcast_to(x, sizes);
}

Dims wrap_dims(Dims dims, int rank) {
  for (int& dim : dims) dim = wrap_dim(dim, rank);
  return dims;
}

Tensor squeeze_ones(const Tensor& x, const Dims& candidates) {
  if (x.rank() == 0) return x;
  Dims dims = wrap_dims(candidates, x.rank());
  std::erase_if(dims, [&](int dim) { return !is_equal(x.size(dim), 1); });
  return squeeze(x, dims);
}

Tensor select(const Tensor& x, int dim, const Sym& index) {
  dim = wrap_dim(dim, x.rank());
  return squeeze(slice(x, dim, position_of(x.size(dim), index), 1), {dim});
}

Tensor slice_range(const Tensor& x, int dim, const std::optional<Sym>& start, const std::optional<Sym>& end,
                   const Sym& step) {
  dim = wrap_dim(dim, x.rank());
  const Range range = range_of(x.size(dim), start, end, step);
  return slice(x, dim, range.start, range.size, step);
}

Tensors split_with_sizes(const Tensor& x, const Shape& sizes, int dim) {
  dim = wrap_dim(dim, x.rank());
  Tensors parts;
  Sym start = 0;
  for (const Sym& size : sizes) {
    parts.push_back(slice(x, dim, start, size));
    start = start + size;
  }
  require(assume_equal(start, x.size(dim)), "the parts of a split do not add up to the whole");
  return parts;
}

Tensors split(const Tensor& x, const Sym& size, int dim) {
  const Sym& length = x.size(wrap_dim(dim, x.rank()));
  const int64_t count = std::max<int64_t>(ceil_div(length.hint(), size.hint()).constant(), 1);
  const Sym last = length - size * (count - 1);
  require(assume_at_most(count > 1 ? 1 : 0, last) && assume_at_most(last, size), "a split needs a positive size");
  Shape sizes(checked_unrolling(count), size);
  sizes.back() = last;
  return split_with_sizes(x, sizes, dim);
}

Tensors unbind(const Tensor& x, int dim) {
  Tensors parts(checked_unrolling(specialize(x.size(wrap_dim(dim, x.rank())))));
  for (int64_t i = 0; i < std::ssize(parts); ++i) parts[i] = select(x, dim, i);
  return parts;
}

Tensor diagonal(const Tensor& x, const Sym& offset, int rows, int columns) {
  rows = wrap_dim(rows, x.rank());
  columns = wrap_dim(columns, x.rank());
  const Sym first_row = max(-offset, 0);
  const Sym first_column = max(offset, 0);
  const Sym length = max(min(x.size(rows) - first_row, x.size(columns) - first_column), 0);
  Dims order = all_dims(x.rank());
  std::erase_if(order, [&](int dim) { return dim == rows || dim == columns; });
  Shape sizes = pick(x.sizes(), order);
  sizes.push_back(length);
  order.insert(order.end(), {rows, columns});

  Tensors indices;
  for (int dim = 0; dim < std::ssize(sizes); ++dim) indices.push_back(positions(sizes, dim));
  indices.push_back(indices.back() + first_column);
  indices[sizes.size() - 1] = indices[sizes.size() - 1] + first_row;
  return gather(permute(x, order), indices);
}

Tensor unfold(const Tensor& x, int dim, const Sym& size, const Sym& step) {
  if (x.rank() == 0) return slice(at_least_1d(x), 0, 0, size);
  dim = wrap_dim(dim, x.rank());
  return window(x, dim, (x.size(dim) - size) / step + 1, step, size);
}

/// The storage is the operand's elements in row-major order. Each dimension is split off the last one as a window.
Tensor as_strided(const Tensor& x, const Shape& sizes, const Shape& strides, const std::optional<Sym>& offset) {
  require(sizes.size() == strides.size(), "as_strided needs a stride per dimension");
  const Tensor storage = reshape(x, {x.numel()});
  if (is_equal(product(sizes), 0)) return reshape(slice(storage, 0, 0, 0), sizes);
  Dims order = dims_by_stride(strides);
  std::erase_if(order, [&](int dim) { return sizes[dim] == 1; });
  Sym extent = 1;
  for (int dim : order) extent = extent + (sizes[dim] - 1) * strides[dim];
  require<Unsupported>(assume_at_most(0, offset.value_or(0)) && assume_at_most(offset.value_or(0) + extent, x.numel()),
                       "as_strided reaches outside its tensor");

  Tensor result = slice(storage, 0, offset.value_or(0), extent);
  for (int dim : order) {
    extent = extent - (sizes[dim] - 1) * strides[dim];
    Shape split_off = with_size(result.sizes(), result.rank() - 1, sizes[dim]);
    split_off.push_back(extent);
    // A reshape is the same where nothing lies between the windows, and a write through it needs no scatter.
    result = strides[dim] == extent ? reshape(result, split_off)
                                    : window(result, result.rank() - 1, sizes[dim], strides[dim], extent);
  }
  Dims back = all_dims(static_cast<int>(order.size()));
  std::ranges::sort(back, {}, [&](int position) { return order[position]; });
  return reshape(permute(reshape(result, pick(sizes, order)), back), sizes);
}

/// Unlike other views, this one starts from the storage's root, laid out as it is in eager.
Value as_strided_of_storage(const Operator& op, KeySet keys, Stack& arguments) {
  const Tensor x = unbox<Tensor>(arguments[0]);
  require(x.alias != nullptr, "as_strided needs a tensor with the Functionalize key");
  Alias root{x.alias->storage};
  require<Unsupported>(root.storage->strides && (x.alias->steps.empty() || !arguments[3].is_none()),
                       "as_strided needs to know where its tensor lies in memory");
  require<Unsupported>(!is_negated(x), "as_strided of a tensor that is conjugated or negated");
  const KeyScope below({.excluded = {Key::functionalize}});
  const Dims order = dims_by_stride(*root.storage->strides);
  const Tensor in_memory_order = permute(from_pairs(traced_tensor(root.read()), x.dtype()), order);
  const Shape dense = contiguous_strides(in_memory_order.sizes());
  for (int dim = 0; dim < in_memory_order.rank(); ++dim)
    require<Unsupported>(
        in_memory_order.size(dim) == 1 || assume_equal((*root.storage->strides)[order[dim]], dense[dim]),
        "as_strided of a tensor with gaps");
  arguments[0] = in_memory_order;
  const Tensor view = unbox<Tensor>(op.redispatch(keys.below(Key::functionalize), arguments));
  return from_pairs(view_of(root, view.node), x.dtype());
}

Tensor narrow(const Tensor& x, int dim, const Sym& start, const Sym& length) {
  dim = wrap_dim(dim, x.rank());
  const Sym& size = x.size(dim);
  const bool starts_within = assume_at_most(-size, start) && assume_at_most(start, size);
  const Sym first = range_of(size, start, std::nullopt, 1).start;
  require<Unsupported>(starts_within && assume_at_most(first + length, size), "narrow reaches outside its tensor");
  return slice(x, dim, first, length);
}

/// Each `foo_copy` is `foo` with a schema that shares no storage.
void define_copying_forms(Registry& ops) {
  for (const char* name : {"alias", "detach", "view", "expand", "permute", "t", "transpose.int", "unsqueeze", "squeeze",
                           "squeeze.dim", "squeeze.dims", "select.int", "slice.Tensor", "split.Tensor",
                           "split_with_sizes", "unbind.int", "diagonal", "unfold"}) {
    const Operator& viewing = ops.at(fmt::format("aten::{}", name));
    std::string schema = viewing.schema().text;
    for (const std::string_view annotation : {"(a -> *)", "(a)"})
      for (size_t at = schema.find(annotation); at != std::string::npos; at = schema.find(annotation))
        schema.erase(at, annotation.size());
    schema.insert(schema.find_first_of(".("), "_copy");
    ops.implement(ops.define(schema), Key::composite, [&viewing](const Operator&, KeySet keys, Stack& arguments) {
      return viewing.redispatch(keys, arguments);
    });
  }
  ops.composite("aten::narrow_copy(Tensor self, int dim, SymInt start, SymInt length) -> Tensor", narrow);
}

}  // namespace

void define_views(Registry& ops) {
  for (const char* name : {"alias", "detach", "lift_fresh"})
    ops.composite(fmt::format("aten::{}(Tensor(a) self) -> Tensor(a)", name), same);
  ops.composite("aten::view(Tensor(a) self, SymInt[] size) -> Tensor(a)", view);
  ops.composite("aten::_unsafe_view(Tensor self, SymInt[] size) -> Tensor", view);
  ops.composite("aten::_reshape_alias(Tensor(a) self, SymInt[] size, SymInt[] stride) -> Tensor(a)", view);
  ops.composite("aten::expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)", expand);
  ops.composite("aten::permute(Tensor(a) self, int[] dims) -> Tensor(a)",
                [](const Tensor& x, const Dims& dims) { return permute(x, wrap_dims(dims, x.rank())); });
  ops.composite("aten::t(Tensor(a) self) -> Tensor(a)", [](const Tensor& x) { return transpose(x, 0, -1); });
  ops.composite("aten::transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)", transpose);
  ops.composite("aten::unsqueeze(Tensor(a) self, int dim) -> Tensor(a)", unsqueeze);
  ops.composite("aten::squeeze(Tensor(a) self) -> Tensor(a)",
                [](const Tensor& x) { return squeeze_ones(x, all_dims(x.rank())); });
  ops.composite("aten::squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)",
                [](const Tensor& x, int dim) { return squeeze_ones(x, {dim}); });
  ops.composite("aten::squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)", squeeze_ones);
  ops.composite("aten::select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)", select);
  ops.composite(
      "aten::slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor(a)",
      slice_range);
  ops.composite("aten::split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]", split);
  ops.composite("aten::split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
                split_with_sizes);
  ops.composite("aten::unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]", unbind);
  ops.composite("aten::diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)", diagonal);
  ops.composite("aten::unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)", unfold);
  Operator& strided = ops.composite(
      "aten::as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None) -> Tensor(a)",
      as_strided);
  ops.implement(strided, Key::functionalize, as_strided_of_storage);
  define_copying_forms(ops);
}

}  // namespace fusee
