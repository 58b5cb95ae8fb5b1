#pragma once

#include "dispatch/value.h"

namespace fusee {

/// The dtype that PyTorch gives these operands together. Tensors of rank 0, and after them numbers, count only if they
/// are of a higher category: bool, integer, floating point.
DType result_type(const std::vector<Operand>& operands);

/// `dtype` if it is floating point, and else the default that is.
DType floating(DType dtype);

double largest_finite(DType dtype);
/// `value`, to fill a tensor with. A number that overflows the dtype is unsupported, since eager may refuse it.
const Operand& fitting(const Operand& value, DType dtype);

/// A bound for clamping values of `dtype`. An integer beyond the dtype's range on its own side limits nothing; beyond
/// the other side it is unsupported, since eager refuses it.
Operand bound_within(const Operand& bound, DType dtype, bool is_upper);

/// `x` in the type that arithmetic is done in.
Tensor widen(const Tensor& x);
/// Computes in that type, and rounds the result to the dtype of `x`.
Tensor widened(const Tensor& x, FunctionRef<Tensor(const Tensor&)> compute);

/// The operands rounded to `dtype`, widened, and broadcast against each other.
Tensors promoted(const std::vector<Operand>& operands, DType dtype);

}  // namespace fusee
