// The numbers that candidates are tried on, and the check of their results.
#pragma once

#include "runtime/call.h"

namespace fusee::tune {

/// The same seed gives the same elements. None is subnormal, which would be slow, however its bytes are read.
std::vector<std::byte> made_up_elements(DType dtype, size_t bytes, uint32_t seed, bool may_be_indices);

/// In row-major order.
std::vector<double> values_of(const TensorView& view);

/// Whether they differ by no more than another order of summing would explain.
bool agree(DType dtype, std::span<const double> got, std::span<const double> expected);

}  // namespace fusee::tune
