#pragma once

#include "memory.h"
#include "runtime/program.h"

namespace fusee::simulator {

/// Does what the step asks of a library, element by element. It throws if the library would refuse a layout.
void run_library_matmul(const MatmulStep& step, std::span<const int64_t> sizes, std::span<const Pointer> buffers,
                        Memory& memory);

}  // namespace fusee::simulator
