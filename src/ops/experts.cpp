// What a mixture of experts needs: multiplying each expert's rows by its matrix.

#include "ops/experts.h"

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor grouped_product(const Tensor& a, const Tensor& b, const std::optional<Tensor>& offsets,
                       const std::optional<Tensor>& bias, std::optional<DType> dtype) {
  require<Unsupported>(b.rank() == 3 && !bias && dtype.value_or(a.dtype()) == a.dtype(),
                       "only rows can be grouped, without a bias or another dtype");
  if (!offsets) return operators().at("aten::bmm").call(a, b);
  if (a.numel() == 0 || b.numel() == 0) return full({a.dtype(), {a.size(0), b.size(2)}}, 0);
  require(a.rank() == 2 && a.dtype() == b.dtype() && offsets->rank() == 1 && is_equal(offsets->size(0), b.size(0)),
          "needs a matrix of rows, matrices of its dtype, and an offset for each");
  const Tensor numbers = runs_of(a.size(0), cast(*offsets, DType::i64));
  return cast(call_primitive(Prim::grouped_matmul, {a, b, numbers}), a.dtype());
}

}  // namespace

Tensor count_below(const Tensor& values, const Sym& count) {
  return squeeze(reduce(cast(less(values, unsqueeze(iota(count), 1)), DType::i64), {1}, "sum"), {1});
}

Tensor runs_of(const Sym& count, const Tensor& ends) { return minimum(count_below(ends - 1, count), ends.size(0) - 1); }

void define_experts(Registry& ops) {
  ops.composite(
      "aten::_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? out_dtype=None) "
      "-> Tensor",
      grouped_product);
  // What transformers has in place of that under Dynamo or an export. Rows past the last group are zeros.
  ops.composite("transformers::grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> Tensor",
                [](const Tensor& rows, const Tensor& matrices, const Tensor& ends) {
                  const Tensor count = cast(slice(ends, 0, ends.size(0) - 1, 1), DType::i64);
                  return where(less(unsqueeze(iota(rows.size(0)), 1), count),
                               grouped_product(rows, matrices, ends, std::nullopt, std::nullopt), 0);
                });
}

}  // namespace fusee
