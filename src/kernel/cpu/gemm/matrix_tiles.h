// The microkernels for AMX. Its registers hold 16 rows of 64 bytes: 32 steps of the depth in bf16, or 64 in bytes, for
// 16 rows or for half of a panel's columns.
#pragma once

#include "kernel/cpu/gemm/microkernel.h"

namespace fusee::kernel {

/// Whether it can multiply by packed weights in this format, and sums of so many products if they are integers.
inline bool suits_matrix_unit(const WeightFormat& format, const Sym& products) {
  return format.is_integer() ? proves_multiple(products, 64) : format.bits == 16;
}

/// With fewer rows, vector tiles keep up with memory, and AMX's sums would mostly be those of no row.
inline int64_t fewest_matrix_rows(const WeightFormat& format) { return format.is_integer() ? 8 : 3; }

/// Shapes the registers for `body`, and frees them after it, since other code in this thread may shape them otherwise.
void with_matrix_unit(Emitter& out, FunctionRef<void()> body);

}  // namespace fusee::kernel
