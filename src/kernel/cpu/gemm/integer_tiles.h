// The microkernel for weights in an integer format, and the quantised activations that it multiplies them by.
#pragma once

#include "kernel/cpu/gemm/microkernel.h"

namespace fusee::kernel {

/// Fills a cell from a vector of a group's activations.
void quantize_cell(const WeightFormat& format, const Target& target, Value cell, Value activations);

/// The `quad`-th four codes of the group at `words`, as the bytes of each lane.
Value load_codes(const WeightFormat& format, Value words, int lanes, int quad);

}  // namespace fusee::kernel
