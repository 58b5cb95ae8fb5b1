#pragma once

#include "dispatch/value.h"

namespace fusee {

/// A `scatter` of traced tensors that combines by `kind`, and gives the same bits in whichever order a GPU's threads
/// run. Only a `sum` needs atomics.
Tensor scatter_in_order(const Tensor& x, const Tensor& values, Tensors indices, const std::string& kind);

}  // namespace fusee
