// What a mixture of experts needs: multiplying each expert's rows by its matrix.

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// Blocks copy every matrix twice, which costs about as much as reading it once for each of this many rows.
constexpr int64_t rows_worth_blocks = 8;

Tensor clamp(const Tensor& index, const Sym& size) { return minimum(maximum(index, 0), size - 1); }

/// For each of `count` items, which of the consecutive runs with these `ends` it is in. The last run takes the rest.
Tensor runs_of(const Sym& count, const Tensor& ends) {
  const Tensor is_past = less_equal(ends, unsqueeze(iota(count), 1));
  return clamp(squeeze(reduce(cast(is_past, DType::i64), {1}, "sum"), {1}), ends.size(0));
}

/// Reads only the matrices of the groups that have rows, and those where they lie.
Tensor row_by_row(const Tensor& rows, const Tensor& matrices, const Tensor& ends) {
  const Tensor own = take(matrices, 0, runs_of(rows.size(0), ends));
  return squeeze(reduce(unsqueeze(widen(rows), 2) * widen(own), {1}, "sum"), {1});
}

/// Cuts each group's rows into blocks of the mean group's size. However the rows are shared out, twice as many blocks
/// as groups hold them, so one batched matmul of known size does it all.
Tensor in_blocks(const Tensor& rows, const Tensor& matrices, const Tensor& ends) {
  const Sym& count = rows.size(0);
  const Sym& groups = ends.size(0);
  const Sym height = ceil_div(count, groups);
  const Tensor starts = slice(pad(ends, 0, 1, 0, 0), 0, 0, groups);
  const Tensor blocks = (ends - starts + (height - 1)) / height;
  const Tensor block_ends = operators().at("aten::cumsum").call(blocks, 0);
  // How far each group's rows move to start a block.
  const Tensor shifts = (block_ends - blocks) * height - starts;

  const Tensor owners = runs_of(2 * groups, block_ends);
  const Tensor sources = unsqueeze(iota(2 * groups) * height - take(shifts, 0, owners), 1) + iota(height);
  const Tensor products =
      operators().at("aten::bmm").call(take(rows, 0, clamp(sources, count)), take(matrices, 0, owners));
  const Sym slots = 2 * groups * height;
  return take(reshape(products, {slots, matrices.size(2)}), 0,
              clamp(iota(count) + take(shifts, 0, runs_of(count, ends)), slots));
}

Tensor grouped_product(const Tensor& a, const Tensor& b, const std::optional<Tensor>& offsets,
                       const std::optional<Tensor>& bias, std::optional<DType> dtype) {
  require<Unsupported>(b.rank() == 3 && !bias && dtype.value_or(a.dtype()) == a.dtype(),
                       "only rows can be grouped, without a bias or another dtype");
  if (!offsets) return operators().at("aten::bmm").call(a, b);
  if (a.numel() == 0 || b.numel() == 0) return full({a.dtype(), {a.size(0), b.size(2)}}, 0);
  // Either way is right for all sizes, so the example decides without a guard.
  const bool has_few_rows = a.size(0).hint() <= rows_worth_blocks * b.size(0).hint();
  return cast((has_few_rows ? row_by_row : in_blocks)(a, b, cast(*offsets, DType::i64)), a.dtype());
}

}  // namespace

void define_experts(Registry& ops) {
  ops.composite(
      "aten::_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? out_dtype=None) "
      "-> Tensor",
      grouped_product);
}

}  // namespace fusee
