#pragma once

#include "kernel/gpu/block.h"
#include "memory.h"

namespace fusee::simulator {

struct Launch {
  int64_t blocks = 0;
  std::vector<Pointer> pointers;
  std::vector<int64_t> integers;
};

/// Interprets a kernel one cluster after another, with all of a cluster's threads in lock step.
void run_launch(const kernel::simt::Kernel& kernel, const GpuLimits& gpu, const Launch& launch, Memory& memory);

}  // namespace fusee::simulator
