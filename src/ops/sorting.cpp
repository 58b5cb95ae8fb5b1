// Sorting, and the largest or smallest few.

#include "core/error.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor as_numbers(const Tensor& x) { return x.dtype() == DType::boolean ? cast(x, DType::u8) : widen(x); }

/// The positions of the first `count` elements in sorted order.
Tensor order_of(const Tensor& x, int dim, bool descending, const Sym& count) {
  if (x.numel() == 0 || x.size(dim) == 1 || count == 0) return full({DType::i64, with_size(x.sizes(), dim, count)}, 0);
  if (count == x.size(dim)) return call_primitive(Prim::argsort, {as_numbers(x)}, {Shape{dim}, descending});
  return call_primitive(Prim::top_k, {as_numbers(x)}, {Shape{dim}, descending, count});
}

Tensor picked(const Tensor& x, int dim, const Tensor& order) {
  return order.numel() == 0 ? full({x.dtype(), order.sizes()}, 0) : gather(x, indices_along(dim, order));
}

Tensors sort(const Tensor& x, int dim, bool descending) {
  dim = wrap_dim(dim, x.rank());
  if (x.rank() == 0) return {x, full({DType::i64, {}}, 0)};
  const Tensor order = order_of(x, dim, descending, x.size(dim));
  return {picked(x, dim, order), order};
}

Tensors top(const Tensor& x, const Sym& count, int dim, bool largest) {
  dim = wrap_dim(dim, x.rank());
  if (x.rank() == 0) return sort(x, dim, largest);
  require(assume_at_most(0, count) && assume_at_most(count, x.size(dim)), "topk cannot take {} of {} elements",
          count.hint(), x.size(dim).hint());
  const Tensor order = order_of(x, dim, largest, count);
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
