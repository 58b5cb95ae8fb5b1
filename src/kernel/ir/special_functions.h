// The error and gamma functions for a CPU's vectors, as C defines them.
#pragma once

#include "kernel/ir/floats.h"

namespace fusee::kernel {

Value erf(Value x);
Value erfc(Value x);
Value lgamma(Value x);

}  // namespace fusee::kernel
