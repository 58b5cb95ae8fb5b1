#include "ops/promotion.h"

#include <array>
#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

int category(DType dtype) {
  return is_complex(dtype) ? 3 : is_float(dtype) ? 2 : static_cast<int>(dtype != DType::boolean);
}

/// A Python number has the default precision.
DType type_of_number(DType dtype) {
  if (is_complex(dtype)) return promote(default_float(), DType::c64);
  return is_float(dtype) ? default_float() : dtype;
}

}  // namespace

DType result_type(const std::vector<Operand>& operands) {
  enum Tier : uint8_t { with_dimensions, rank_zero, number };
  std::array<std::optional<DType>, 3> tiers;
  for (const Operand& operand : operands) {
    const Tensor* tensor = operand.tensor();
    Tier tier = number;
    if (tensor != nullptr && !tensor->is_wrapped_number) tier = tensor->rank() > 0 ? with_dimensions : rank_zero;
    const DType dtype = tier == number ? type_of_number(operand.dtype()) : operand.dtype();
    tiers[tier] = promote(tiers[tier].value_or(dtype), dtype);
  }
  DType result = DType::boolean;
  for (const std::optional<DType>& dtype : tiers)
    if (dtype && category(*dtype) > category(result)) result = is_float(result) ? promote(result, DType::c64) : *dtype;
  return result;
}

DType floating(DType dtype) { return is_float(part_type(dtype)) ? dtype : default_float(); }

double largest_finite(DType dtype) {
  if (is_fp8(dtype)) return dtype == DType::e4m3 ? 448 : 57344;
  if (dtype == DType::f16) return 65504;
  if (dtype == DType::bf16) return 0x1.fep127;
  return dtype == DType::f32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
}

const Operand& fitting(const Operand& value, DType dtype) {
  dtype = part_type(dtype);
  const std::optional<double> number = value.constant();
  if (!number || dtype == DType::boolean) return value;
  const double highest = is_float(dtype) ? largest_finite(dtype) : static_cast<double>(highest_integer(dtype));
  const double lowest = is_signed_integer(dtype) ? static_cast<double>(lowest_integer(dtype)) : -highest;
  require<Unsupported>((*number >= lowest && *number <= highest) || (is_float(dtype) && !std::isfinite(*number)),
                       "{} does not fit {}", *number, name_of(dtype));
  return value;
}

Operand bound_within(const Operand& bound, DType dtype, bool is_upper) {
  const std::optional<Sym> value = bound.integer();
  if (!value || is_float(dtype) || dtype == DType::i64) return bound;
  const Sym lowest = lowest_integer(dtype);
  const Sym highest = highest_integer(dtype);
  require<Unsupported>(is_upper ? is_at_most(lowest, *value) : is_at_most(*value, highest), "{} does not fit {}",
                       value->hint(), name_of(dtype));
  return is_upper ? min(*value, highest) : max(*value, lowest);
}

Tensor widen(const Tensor& x) { return cast(x, compute_type(x.dtype())); }

Tensor widened(const Tensor& x, FunctionRef<Tensor(const Tensor&)> compute) {
  return cast(compute(widen(x)), x.dtype());
}

Tensors promoted(const std::vector<Operand>& operands, DType dtype) {
  Shape sizes;
  for (const Operand& operand : operands)
    if (const Tensor* tensor = operand.tensor()) sizes = broadcast_shapes(sizes, tensor->sizes());
  Tensors results;
  for (const Operand& operand : operands) {
    const Tensor* tensor = operand.tensor();
    results.push_back(broadcast_to(widen(full({dtype, tensor != nullptr ? tensor->sizes() : sizes}, operand)), sizes));
  }
  return results;
}

}  // namespace fusee
