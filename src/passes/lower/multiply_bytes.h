#pragma once

#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// For a CPU: has the integer kernels compute the products whose operands are both bytes, or dequantised from bytes.
/// Their sums are exact, and zero points and scales are left to the epilogue.
int multiply_bytes(Graph& graph, const Freezing& freezing, const Target& target);

}  // namespace fusee
