// A complex tensor's type is complex, but its node or its bytes are pairs of reals, as `core/pairs.h` has them.
#pragma once

#include "core/pairs.h"
#include "dispatch/tensor.h"

namespace fusee {

/// The same elements and storage, with the type of the pairs. A real tensor stays.
Tensor as_pairs(Tensor tensor);
/// The reverse, for a tensor that had `dtype`.
Tensor from_pairs(Tensor pairs, DType dtype);

/// Whether a step of a view negates the elements or conjugates them, which is a product of pairs by 1 and -1. Eager
/// only sets a bit for these.
inline bool negates(const Node* step) { return step->op == Prim::neg || step->op == Prim::mul; }
/// Whether a tensor is a view with such a step.
bool is_negated(const Tensor& tensor);

/// A Python number such as `1j`, as an argument.
Tensor complex_number(double real, double imaginary);

}  // namespace fusee
