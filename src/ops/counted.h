#pragma once

#include "dispatch/registry.h"

namespace fusee {

/// The coordinates of the elements that are not zero, one row each. Their number is a size that depends on data.
Tensor nonzero(const Tensor& x);
/// The same for a vector, as a vector.
Tensor nonzero_positions(const Tensor& vector);
/// Of a vector of integers.
Tensor running_sum(const Tensor& vector);

void define_unique(Registry& ops);
void define_suppression(Registry& ops);

}  // namespace fusee
