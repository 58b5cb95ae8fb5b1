#pragma once

#include "kernel/ir/builder.h"

namespace fusee::kernel {

/// Either kind of fp8 as f32.
Value widen_fp8(Value value);

/// Rounds f32 to the nearest, with ties to even. What is too large becomes infinite in e5m2, and 448 in e4m3.
Value round_to_fp8(Value value, DType dtype);

}  // namespace fusee::kernel
