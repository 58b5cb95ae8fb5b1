#pragma once

#include "dispatch/value.h"

namespace fusee {

/// An accumulating `scatter` of traced tensors that gives the same bits in whichever order a GPU's threads run.
Tensor scatter_add_in_order(const Tensor& x, const Tensor& values, Tensors indices);

}  // namespace fusee
