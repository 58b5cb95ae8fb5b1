#pragma once

#include "dispatch/value.h"

namespace fusee {

/// Passes `state` through `step` for each number from 0 up to `count`, or down if it `descends`. A few steps are
/// unrolled, so that they stay in one program with their neighbours. More are a loop, which compiles in the same time
/// for any count, and then the step's number is a tensor of rank 0.
Tensors iterate(const Sym& count, Tensors state, bool descends,
                FunctionRef<Tensors(const Operand& number, const Tensors& state)> step);

/// The slice of size 1 at such a number.
Tensor slice_at(const Tensor& x, int dim, const Operand& number);

}  // namespace fusee
