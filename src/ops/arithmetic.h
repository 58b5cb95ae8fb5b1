#pragma once

#include <limits>

#include "dispatch/value.h"

// The primitives that compute, as plain functions. They broadcast, and numbers take the dtype of the tensor beside
// them, but tensors are never promoted: `promotion.h` does that.

namespace fusee {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

Tensor cast(const Tensor& x, DType dtype);
/// A number, or a tensor that is cast and broadcast, as a tensor of this type.
Tensor full(const Type& type, const Operand& value);

Tensor elementwise(Prim op, const Tensor& x);
Tensor elementwise(Prim op, const Operand& a, const Operand& b);
Tensor libm(const std::string& function, const Tensor& x);
Tensor libm(const std::string& function, const Operand& a, const Operand& b);
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

Tensor operator-(const Tensor& x);
Tensor operator~(const Tensor& x);
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator^(const Operand& a, const Operand& b);
Tensor equal(const Operand& a, const Operand& b);
Tensor not_equal(const Operand& a, const Operand& b);
Tensor less(const Operand& a, const Operand& b);
Tensor less_equal(const Operand& a, const Operand& b);
Tensor maximum(const Operand& a, const Operand& b);
Tensor minimum(const Operand& a, const Operand& b);

Tensor abs(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor is_nan(const Tensor& x);
/// `x * factor`, or `x` itself for a factor of 1.
Tensor scaled(const Tensor& x, const Operand& factor);
/// `x` to a constant power, without `pow` where a product or a root will do.
Tensor power(const Tensor& x, double exponent);

/// What a `sum`, `prod`, `max` or `min` starts from.
Operand identity_of(const std::string& kind, DType dtype);
/// Reduces ascending `dims`, which stay with size 1.
Tensor reduce(const Tensor& x, const Dims& dims, const std::string& kind);
/// The logarithm of the sum of exponentials over `dims`, which stay with size 1.
Tensor log_sum_exp(const Tensor& x, const Dims& dims);

}  // namespace fusee
