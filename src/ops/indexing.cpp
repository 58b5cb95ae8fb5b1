// Operators that read or write at positions which a tensor holds.

#include <algorithm>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/counted.h"
#include "ops/operators.h"
#include "ops/ordered_sums.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// An index for some dimensions of a tensor. The others are taken whole.
using Subscripts = std::vector<std::optional<Tensor>>;

enum class Negative : bool { raises, wraps };

bool is_mask(const Tensor& index) { return index.dtype() <= DType::u8; }

Tensor checked(const Tensor& index, const Sym& size, Negative negative) {
  require<Unsupported>(!is_mask(index), "it takes no mask as an index");
  require<Unsupported>(assume_at_most(min(index.numel(), 1), size), "a dimension of size 0 cannot be indexed");
  return call_primitive(Prim::check_index, {cast(index, DType::i64)}, {size, negative == Negative::wraps});
}

/// One index per dimension of `x`, each of the shape of `x[subscripts]`.
Tensors resolve(const Tensor& x, Subscripts subscripts, Negative negative) {
  require(std::ssize(subscripts) <= x.rank(), "too many indices for a tensor of rank {}", x.rank());
  subscripts.resize(x.rank());
  Dims indexed;
  Dims whole;
  Shape common;
  for (int dim = 0; dim < x.rank(); ++dim) {
    (subscripts[dim] ? indexed : whole).push_back(dim);
    if (subscripts[dim]) common = broadcast_shapes(common, subscripts[dim]->sizes());
  }
  require(!indexed.empty(), "indexing needs at least one index");
  // The indices' dimensions take the place of those that they index if these are adjacent, and else come first.
  const int start = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  const int end = start + static_cast<int>(common.size());
  Shape sizes = pick(x.sizes(), whole);
  sizes.insert(sizes.begin() + start, common.begin(), common.end());

  Tensors indices(x.rank());
  for (int i = 0; i < std::ssize(whole); ++i) indices[whole[i]] = positions(sizes, i < start ? i : i + end - start);
  for (int dim : indexed) {
    const Tensor index = checked(*subscripts[dim], x.size(dim), negative);
    indices[dim] = broadcast_to(placed_at(index, end - index.rank(), static_cast<int>(sizes.size())), sizes);
  }
  return indices;
}

/// The indices for `index_select` and its kin, where a vector indexes one dimension.
Tensors resolve_vector(const Tensor& x, int dim, const Tensor& index, Negative negative = Negative::raises) {
  Subscripts subscripts(wrap_dim(dim, x.rank()) + 1);
  subscripts.back() = at_least_1d(index);
  return resolve(at_least_1d(x), std::move(subscripts), negative);
}

/// The indices for `gather` and `scatter`, where `index` gives one coordinate of each element.
Tensors resolve_coordinate(const Tensor& x, int dim, const Tensor& index) {
  const Shape sizes = at_least_1d(x).sizes();
  const Tensor coordinates = at_least_1d(index);
  require<Unsupported>(coordinates.rank() == std::ssize(sizes), "an index must have its tensor's rank");
  dim = wrap_dim(dim, x.rank());
  for (int d = 0; d < coordinates.rank(); ++d)
    require<Unsupported>(d == dim || assume_at_most(coordinates.size(d), sizes[d]),
                         "an index is larger than its tensor");
  return indices_along(dim, checked(coordinates, sizes[dim], Negative::raises));
}

Tensor scatter(const Tensor& x, Tensors indices, const Operand& values, bool accumulate, bool sorts = false) {
  const DType sums = x.dtype() == DType::boolean ? DType::i64 : compute_type(x.dtype());
  const Tensor base = at_least_1d(accumulate ? cast(x, sums) : x);
  const Tensor placed = full({base.dtype(), indices[0].sizes()}, fitting(values, x.dtype()));
  if (sorts) return cast(reshape(scatter_in_order(base, placed, std::move(indices), "sum"), x.sizes()), x.dtype());
  indices.insert(indices.begin(), {base, placed});
  return cast(reshape(call_primitive(Prim::scatter, std::move(indices), {accumulate}), x.sizes()), x.dtype());
}

void require_fit(const Tensor& mask, const Tensor& x, int dim) {
  for (int d = 0; d < mask.rank(); ++d)
    require<IndexOutOfRange>(dim + d < x.rank() && assume_equal(mask.size(d), x.size(dim + d)),
                             "the shape of a mask does not match its tensor's");
}

/// Replaces each mask by the coordinates that it selects.
Subscripts without_masks(const Tensor& x, const Subscripts& subscripts) {
  Subscripts plain;
  for (const std::optional<Tensor>& subscript : subscripts) {
    if (!subscript || !is_mask(*subscript)) {
      plain.push_back(subscript);
      continue;
    }
    require<Unsupported>(subscript->rank() > 0, "it has no kernel for a mask of rank 0");
    require_fit(*subscript, x, static_cast<int>(plain.size()));
    const Tensor coordinates = nonzero(*subscript);
    for (int dim = 0; dim < subscript->rank(); ++dim) plain.emplace_back(squeeze(slice(coordinates, 1, dim, 1), {1}));
  }
  return plain;
}

Tensor index(const Tensor& x, const Subscripts& subscripts) {
  return gather(x, resolve(x, without_masks(x, subscripts), Negative::wraps));
}

/// Whether it is `x[..., mask] = value`, for a value that is the same for every element that the mask selects.
bool is_fill_under_mask(const Tensor& x, const Subscripts& subscripts, const Tensor& value) {
  return std::ranges::count_if(subscripts, [](const auto& subscript) { return subscript.has_value(); }) == 1 &&
         is_mask(*subscripts.back()) &&
         (value.numel() == 1 || value.rank() <= x.rank() - (std::ssize(subscripts) - 1) - subscripts.back()->rank());
}

/// That needs no count.
Tensor put_under_mask(const Tensor& x, const Subscripts& subscripts, const Tensor& value, bool accumulate) {
  const Tensor& mask = *subscripts.back();
  const int dim = static_cast<int>(subscripts.size()) - 1;
  require_fit(mask, x, dim);
  const Tensor filler = full(x.type, value.numel() == 1 ? reshape(value, {}) : value);
  return where(placed_at(mask, dim, x.rank()),
               accumulate ? widened(x, [&](const Tensor& v) { return v + filler; }) : filler, x);
}

Tensor index_put(const Tensor& x, Subscripts subscripts, Tensor values, bool accumulate) {
  while (!subscripts.empty() && !subscripts.back()) subscripts.pop_back();
  if (is_fill_under_mask(x, subscripts, values)) return put_under_mask(x, subscripts, values, accumulate);
  Tensors indices = resolve(x, without_masks(x, subscripts), Negative::wraps);
  for (Tensor& index : indices) index = at_least_1d(index);
  while (values.rank() > indices[0].rank()) values = squeeze(values, {0});
  // On CUDA, eager sorts the indices of this operator, and so is deterministic whatever the user has asked for.
  return scatter(x, std::move(indices), values, accumulate, accumulate && follows_cuda() && is_float(x.dtype()));
}

Tensor index_fill(const Tensor& x, int dim, const Tensor& index, const Operand& value) {
  return scatter(x, resolve_vector(x, dim, index, Negative::wraps), value, false);
}

template <bool accumulate>
Tensor scatter_along(const Tensor& x, int dim, const Tensor& index, Operand source) {
  if (index.numel() == 0) return x;
  if (const Tensor* whole = source.tensor(); whole != nullptr && whole->rank() > 0) {
    Tensor part = *whole;
    for (int d = 0; d < part.rank(); ++d) {
      const Sym size = at_least_1d(index).size(d);
      require<Unsupported>(assume_at_most(size, part.size(d)), "an index is larger than its source");
      part = slice(part, d, 0, size);
    }
    source = part;
  }
  return scatter(x, resolve_coordinate(x, dim, index), source, accumulate);
}

}  // namespace

void define_indexing(Registry& ops) {
  ops.composite(
      "aten::embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, bool scale_grad_by_freq=False, bool "
      "sparse=False) -> Tensor",
      [](const Tensor& table, const Tensor& ids) { return gather(table, resolve(table, {ids}, Negative::raises)); });
  ops.composite("aten::index.Tensor(Tensor self, Tensor?[] indices) -> Tensor", index);
  ops.composite("aten::_unsafe_index.Tensor(Tensor self, Tensor?[] indices) -> Tensor", index);
  ops.composite("aten::index_select(Tensor self, int dim, Tensor index) -> Tensor",
                [](const Tensor& x, int dim, const Tensor& index) {
                  const Tensor selected = gather(at_least_1d(x), resolve_vector(x, dim, index));
                  return x.rank() == 0 ? reshape(selected, {}) : selected;
                });
  ops.composite("aten::gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
                [](const Tensor& x, int dim, const Tensor& index) {
                  if (index.numel() == 0) return full({x.dtype(), index.sizes()}, 0);
                  return reshape(gather(at_least_1d(x), resolve_coordinate(x, dim, index)), index.sizes());
                });

  ops.composite("aten::index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
                index_put);
  ops.composite(
      "aten::_index_put_impl_(Tensor(a!) self, Tensor?[] indices, Tensor values, bool accumulate=False, bool "
      "unsafe=False) -> Tensor(a!)",
      index_put);
  ops.composite("aten::index_copy(Tensor self, int dim, Tensor index, Tensor source) -> Tensor",
                [](const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
                  return scatter(x, resolve_vector(x, dim, index), source, false);
                });
  ops.composite("aten::index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor",
                [](const Tensor& x, int dim, const Tensor& index, const Tensor& source, const Operand& alpha) {
                  return scatter(x, resolve_vector(x, dim, index), scaled(widen(source), alpha), true);
                });
  ops.composite("aten::index_fill.int_Scalar(Tensor self, int dim, Tensor index, Scalar value) -> Tensor", index_fill);
  ops.composite("aten::index_fill.int_Tensor(Tensor self, int dim, Tensor index, Tensor value) -> Tensor", index_fill);
  ops.composite("aten::scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor", scatter_along<false>);
  ops.composite("aten::scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor",
                scatter_along<false>);
  ops.composite("aten::scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor", scatter_along<true>);
}

}  // namespace fusee
