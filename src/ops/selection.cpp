// Operators that choose, for each element, one of their operands.

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor choose(const Tensor& condition, const Operand& a, const Operand& b) {
  const DType dtype = result_type({a, b});
  const auto converted = [&](const Operand& operand) {
    return operand.tensor() != nullptr ? cast(*operand.tensor(), dtype) : full({dtype, {}}, operand);
  };
  return where(condition, converted(a), converted(b));
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, const Operand& value) {
  return where(mask, value.tensor() != nullptr ? cast(*value.tensor(), x.dtype()) : fitting(value, x.dtype()), x);
}

Tensor clamp(const Tensor& x, const std::optional<Operand>& low, const std::optional<Operand>& high) {
  std::vector<Operand> bounded{x};
  if (low) bounded.push_back(*low);
  if (high) bounded.push_back(*high);
  const DType dtype = result_type(bounded);
  if (low) bounded[1] = bound_within(*low, dtype, false);
  if (high) bounded.back() = bound_within(*high, dtype, true);
  const Tensors operands = promoted(bounded, dtype);
  const Tensor raised = low ? maximum(operands[0], operands[1]) : operands[0];
  return cast(high ? minimum(raised, operands.back()) : raised, dtype);
}

Tensor clamp_min(const Tensor& x, const Operand& low) { return clamp(x, low, std::nullopt); }
Tensor clamp_max(const Tensor& x, const Operand& high) { return clamp(x, std::nullopt, high); }

/// How far above the main diagonal each element of the last two dimensions lies.
Tensor diagonals(const Tensor& x) {
  const Shape matrix{x.size(-2), x.size(-1)};
  return positions(matrix, 1) - positions(matrix, 0);
}

}  // namespace

void define_selection(Registry& ops) {
  ops.composite("aten::where.self(Tensor condition, Tensor self, Tensor other) -> Tensor", choose);
  ops.composite("aten::masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor", masked_fill);
  ops.composite("aten::masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor", masked_fill);
  ops.composite("aten::clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor", clamp);
  ops.composite("aten::clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor", clamp);
  ops.composite("aten::clamp_min(Tensor self, Scalar min) -> Tensor", clamp_min);
  ops.composite("aten::clamp_min.Tensor(Tensor self, Tensor min) -> Tensor", clamp_min);
  ops.composite("aten::clamp_max(Tensor self, Scalar max) -> Tensor", clamp_max);
  ops.composite("aten::clamp_max.Tensor(Tensor self, Tensor max) -> Tensor", clamp_max);
  ops.composite("aten::tril(Tensor self, SymInt diagonal=0) -> Tensor",
                [](const Tensor& x, const Sym& diagonal) { return where(less_equal(diagonals(x), diagonal), x, 0); });
  ops.composite("aten::triu(Tensor self, SymInt diagonal=0) -> Tensor",
                [](const Tensor& x, const Sym& diagonal) { return where(less_equal(diagonal, diagonals(x)), x, 0); });
}

}  // namespace fusee
