#pragma once

#include "arithmetic.h"
#include "memory.h"

namespace fusee::simulator {

/// For each lane of a value, the words of all threads.
using Lanes = std::vector<Word*>;

/// Runs shfl, ldmatrix or mma as the PTX ISA defines them, for the warp that begins with thread `first`.
void run_on_warp(kernel::Intrinsic which, int first, const Lanes& operands, const Lanes& results, Memory& memory);

}  // namespace fusee::simulator
