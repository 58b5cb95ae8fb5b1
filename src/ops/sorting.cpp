// Sorting, and the largest or smallest few.

#include <bit>
#include <cmath>

#include "core/error.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// Shorter chunks would not repay the second sort.
constexpr int64_t shortest_chunk = 4;

Tensor as_numbers(const Tensor& x) { return x.dtype() == DType::boolean ? cast(x, DType::u8) : widen(x); }

Tensor order_of(const Tensor& x, int dim, bool descending) {
  if (x.numel() == 0 || x.size(dim) == 1) return full({DType::i64, x.sizes()}, 0);
  return call_primitive(Prim::argsort, {as_numbers(x)}, {Shape{dim}, descending});
}

Tensor picked(const Tensor& x, int dim, const Tensor& order) {
  if (order.numel() == 0) return full({x.dtype(), order.sizes()}, 0);
  Tensors indices;
  for (int other = 0; other < x.rank(); ++other)
    indices.push_back(other == dim ? order : positions(order.sizes(), other));
  return gather(x, std::move(indices));
}

Tensor first_of_order(const Tensor& x, int dim, bool descending, const Sym& count) {
  return slice(order_of(x, dim, descending), dim, 0, count);
}

/// The element that sorts first. NaN sorts last in ascending order, but would win a minimum.
Tensor best_of(const Tensor& x, int dim, bool largest) {
  if (largest || !is_float(x.dtype())) return reduce(x, {dim}, largest ? "max" : "min");
  return where(reduce(is_nan(x), {dim}, "min"), NAN, reduce(where(is_nan(x), infinity, x), {dim}, "min"));
}

/// The best `count` elements lie in the `count` chunks with the best extremes, or after the last whole chunk.
Tensor candidates(const Tensor& x, int dim, bool largest, const Sym& count, int64_t chunk) {
  const Sym chunks = x.size(dim) / chunk;
  const auto in_chunks = [&](const Sym& number) {
    Shape sizes = with_size(x.sizes(), dim, chunk);
    sizes.insert(sizes.begin() + dim, number);
    return sizes;
  };
  const Tensor whole = reshape(slice(x, dim, 0, chunks * chunk), in_chunks(chunks));
  const Tensor extremes = best_of(as_numbers(whole), dim + 1, largest);
  const Tensor inside =
      first_of_order(extremes, dim, largest, count) * Sym(chunk) + positions(in_chunks(count), dim + 1);
  Tensors parts{reshape(inside, with_size(x.sizes(), dim, count * chunk))};
  if (const Sym rest = x.size(dim) - chunks * chunk; rest != 0)
    parts.push_back(positions(with_size(x.sizes(), dim, rest), dim) + chunks * chunk);
  return concat(parts, dim);
}

Tensor best_positions(const Tensor& x, int dim, bool largest, const Sym& count) {
  if (x.numel() != 0 && x.size(dim).is_constant() && count.is_constant() && count != 0) {
    // This length makes the two sorts about equally long.
    const double root = std::sqrt(x.size(dim).constant() / count.constant());
    if (const auto chunk = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(root))); chunk >= shortest_chunk) {
      const Tensor few = candidates(x, dim, largest, count, chunk);
      return picked(few, dim, first_of_order(picked(x, dim, few), dim, largest, count));
    }
  }
  return first_of_order(x, dim, largest, count);
}

Tensors sort(const Tensor& x, int dim, bool descending) {
  dim = wrap_dim(dim, x.rank());
  if (x.rank() == 0) return {x, full({DType::i64, {}}, 0)};
  const Tensor order = order_of(x, dim, descending);
  return {picked(x, dim, order), order};
}

Tensors top(const Tensor& x, const Sym& count, int dim, bool largest) {
  dim = wrap_dim(dim, x.rank());
  if (x.rank() == 0) return sort(x, dim, largest);
  require(assume_at_most(0, count) && assume_at_most(count, x.size(dim)), "topk cannot take {} of {} elements",
          count.hint(), x.size(dim).hint());
  const Tensor order = best_positions(x, dim, largest, count);
  return {picked(x, dim, order), order};
}

}  // namespace

void define_sorting(Registry& ops) {
  ops.composite("aten::sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)", sort);
  ops.composite(
      "aten::sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor values, Tensor "
      "indices)",
      [](const Tensor& x, std::optional<bool>, int dim, bool descending) { return sort(x, dim, descending); });
  ops.composite("aten::argsort(Tensor self, int dim=-1, bool descending=False) -> Tensor",
                [](const Tensor& x, int dim, bool descending) { return sort(x, dim, descending)[1]; });
  ops.composite("aten::argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False) -> Tensor",
                [](const Tensor& x, bool, int dim, bool descending) { return sort(x, dim, descending)[1]; });
  ops.composite(
      "aten::topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor values, Tensor "
      "indices)",
      top);
}

}  // namespace fusee
