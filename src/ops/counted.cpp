// Operators whose results' sizes depend on data. Each reads that size, unless it is told.

#include "ops/counted.h"

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// A vector of `size` elements, with `values` written or added at `places`. Those at `size` or beyond are dropped.
Tensor spread(const Sym& size, int64_t background, const Tensor& values, const Tensor& places, bool adds) {
  const Tensor base = full({DType::i64, {size + 1}}, Sym(background));
  if (places.numel() == 0) return slice(base, 0, 0, size);
  return slice(call_primitive(Prim::scatter, {base, values, minimum(places, size)}, {adds}), 0, 0, size);
}

Tensor nonzero_static(const Tensor& x, const Sym& count, int64_t filler) {
  require(assume_at_most(0, count), "nonzero_static needs a size that is not negative");
  if (x.rank() == 0 || x.numel() == 0 || count == 0) return full({DType::i64, {count, x.rank()}}, Sym(filler));
  const Tensor is_set = reshape(cast(widen(x), DType::boolean), {x.numel()});
  const Tensor places = where(is_set, running_sum(cast(is_set, DType::i64)) - Sym(1), count);
  const Tensor flat = unsqueeze(spread(count, -1, iota(x.numel()), places, false), 1);

  Tensors coordinates(x.rank());
  Tensor rest = flat;
  for (int dim = x.rank() - 1; dim > 0; --dim) {
    const Sym size = max(x.size(dim), 1);
    coordinates[dim] = elementwise(Prim::rem, rest, size);
    rest = rest / size;
  }
  coordinates[0] = rest;
  return where(less(flat, Sym(0)), Sym(filler), concat(coordinates, 1));
}

Tensor within(const Tensor& x, const Sym& size) { return call_primitive(Prim::check_index, {x}, {size, false}); }

/// Position `i` occurs `repeats[i]` times. So an element of the result is the number of runs that end at or before it.
Tensor repeated_positions(const Tensor& repeats, std::optional<Sym> total) {
  require(repeats.rank() == 1, "repeats must be a vector");
  // PyTorch takes the total for a number from data even so, and such a number has to be read.
  if (!total && repeats.numel() == 0) return full({repeats.dtype(), {read_number(full({DType::i64}, 0), {0, 0})}}, 0);
  if (!total)
    total = read_number(repeats, "total",
                        {2 * std::max<int64_t>(repeats.numel().hint(), 1), 0, "repeats can not be negative"}, [&] {
                          const Tensor counts = cast(repeats, DType::i64);
                          return where(reduce(less(counts, 0), {0}, "max"), -1, reduce(counts, {0}, "sum"));
                        });
  if (*total == 0) return full({repeats.dtype(), {0}}, 0);
  const Tensor lengths = within(cast(repeats, DType::i64), *total + 1);
  const Tensor ends = spread(*total, 0, full(lengths.type, 1), running_sum(lengths), true);
  // Zero, unless the call raises because the total is wrong.
  const Tensor excess = within(reduce(lengths, {0}, "sum") - *total, 1);
  return cast(running_sum(ends) + excess, repeats.dtype());
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  require(mask.dtype() == DType::boolean, "masked_select needs a mask of bools");
  const Shape sizes = broadcast_shapes(x.sizes(), mask.sizes());
  const auto flat = [&](const Tensor& it) { return reshape(broadcast_to(it, sizes), {product(sizes)}); };
  return product(sizes) == 0 ? flat(x) : take(flat(x), 0, nonzero_positions(flat(mask)));
}

}  // namespace

Tensor running_sum(const Tensor& vector) {
  if (vector.numel() == 0 || vector.numel() == 1) return vector;
  return call_primitive(Prim::scan, {vector}, {Shape{0}, std::string("sum")});
}

Tensor nonzero(const Tensor& x) {
  if (x.numel() == 0) return nonzero_static(x, 0, -1);
  const Sym count = read_number(x, "nonzero", {std::max<int64_t>(x.numel().hint() / 2, 2), 0}, [&] {
    return reduce(cast(cast(widen(reshape(x, {x.numel()})), DType::boolean), DType::i64), {0}, "sum");
  });
  return nonzero_static(x, count, -1);
}

Tensor nonzero_positions(const Tensor& vector) { return squeeze(nonzero(vector), {1}); }

void define_counted(Registry& ops) {
  ops.composite("aten::nonzero_static(Tensor self, *, SymInt size, int fill_value=-1) -> Tensor", nonzero_static);
  ops.composite("aten::nonzero(Tensor self) -> Tensor", nonzero);
  ops.composite("aten::masked_select(Tensor self, Tensor mask) -> Tensor", masked_select);
  define_unique(ops);
  define_suppression(ops);
  ops.composite("aten::repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor",
                repeated_positions);
}

}  // namespace fusee
