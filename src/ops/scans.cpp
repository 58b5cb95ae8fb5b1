// Running extremes, and running sums of exponentials.

#include "ops/scans.h"

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor running_maximum(const Tensor& x, int dim) {
  return call_primitive(Prim::scan, {x}, {Shape{dim}, std::string("max")});
}

/// Among equal elements, and among NaNs, the latest wins.
template <bool of_maximum>
Tensors running_extreme(const Tensor& x, int dim) {
  dim = wrap_dim(dim, x.rank());
  if (x.rank() == 0 || x.numel() == 0) return {x, full({DType::i64, x.sizes()}, 0)};
  const Tensor numbers = x.dtype() == DType::boolean ? cast(x, DType::u8) : widen(x);
  const auto mirrored = [](const Tensor& v) { return of_maximum ? v : is_float(v.dtype()) ? -v : ~v; };
  const Tensor keys = mirrored(numbers);
  const Tensor records = running_maximum(keys, dim);
  const Tensor is_record = equal(keys, records) | is_nan(keys);
  const Tensor places = running_maximum(where(is_record, positions(x.sizes(), dim), 0), dim);
  return {cast(mirrored(records), x.dtype()), places};
}

Tensor log_cumulative_sum_exp(const Tensor& x, int dim) {
  require<Unsupported>(is_float(x.dtype()), "logcumsumexp needs floating point");
  dim = wrap_dim(dim, x.rank());
  if (x.rank() == 0 || x.numel() == 0) return x;
  const auto absorb = [&](const Tensor& own, const Sym& distance) {
    const Tensor earlier = delayed(own, dim, distance, -infinity);
    // The difference of equal infinities would be NaN.
    const Tensor gap = where(equal(own, earlier), 0, abs(own - earlier));
    return maximum(own, earlier) + libm("log1p", exp(-gap));
  };
  return cast(scan_by_doubling(widen(x), dim, absorb), x.dtype());
}

}  // namespace

Tensor scan_by_doubling(Tensor x, int dim, FunctionRef<Tensor(const Tensor&, const Sym&)> absorb) {
  // Steps beyond the length change nothing, so one program serves all lengths up to this.
  constexpr int64_t usual_lengths = 4096;
  const Sym length = x.size(dim);
  int64_t reach = 1;
  while (reach < (length.is_constant() ? 0 : usual_lengths) || !assume_at_most(length, reach)) {
    x = absorb(x, reach);
    reach *= 2;
  }
  return x;
}

Tensor delayed(const Tensor& x, int dim, const Sym& distance, const Operand& filler) {
  return slice(pad(x, dim, distance, 0, filler), dim, 0, x.size(dim));
}

void define_scans(Registry& ops) {
  ops.composite("aten::cummax(Tensor self, int dim) -> (Tensor values, Tensor indices)", running_extreme<true>);
  ops.composite("aten::cummin(Tensor self, int dim) -> (Tensor values, Tensor indices)", running_extreme<false>);
  ops.composite("aten::logcumsumexp(Tensor self, int dim) -> Tensor", log_cumulative_sum_exp);
}

}  // namespace fusee
