#pragma once

#include "dispatch/value.h"

namespace fusee {

/// A running combination along `dim`, for those that the `scan` primitive lacks. `absorb(x, distance)` combines each
/// element with the one so far before it, and is called for distances that double.
Tensor scan_by_doubling(Tensor x, int dim, FunctionRef<Tensor(const Tensor&, const Sym&)> absorb);

/// `x` moved `distance` places on along `dim`, with `filler` coming in.
Tensor delayed(const Tensor& x, int dim, const Sym& distance, const Operand& filler);

}  // namespace fusee
