// Circular functions and their inverses for a CPU's vectors, as C defines them.
#pragma once

#include "kernel/ir/floats.h"

namespace fusee::kernel {

Value sin(Value x);
Value cos(Value x);
Value tan(Value x);
Value asin(Value x);
Value acos(Value x);
Value atan(Value x);
Value atan2(Value y, Value x);
Value hypot(Value x, Value y);

}  // namespace fusee::kernel
