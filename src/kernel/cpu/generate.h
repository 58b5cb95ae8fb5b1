#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

struct Kernel {
  Function function;
  Sym tasks;
  Sym scratch_bytes;
};

/// The code for a group. `number` makes its name unique. Adds the functions that it calls to `subroutines`.
Kernel generate(const Group& group, size_t number, const Target& target, Subroutines& subroutines);

}  // namespace fusee::kernel
