// The microkernel for AMX. Its registers hold 16 rows of 64 bytes, which is what 16 cells of bf16 are, and half a
// panel's group.
#pragma once

#include "kernel/cpu/gemm/microkernel.h"

namespace fusee::kernel {

/// With fewer rows, vector tiles keep up with memory, and widening integers would cost more than it saves.
inline int64_t fewest_matrix_rows(const WeightFormat& format) { return format.is_integer() ? 12 : 3; }

/// Shapes the registers for `body`, and frees them after it, since other code in this thread may shape them otherwise.
void with_matrix_unit(Emitter& out, FunctionRef<void()> body);

/// Writes a panel of integers, scaled and rounded, as half of a panel of bf16.
void widen_panel(Emitter& out, const WeightFormat& format, Value words, Value scales, int64_t groups, Value to);

}  // namespace fusee::kernel
