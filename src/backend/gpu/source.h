#pragma once

#include <string>

#include "backend/gpu/dialects.h"
#include "kernel/gpu/block.h"

namespace fusee::gpu {

/// A whole translation unit, with the kernel under its function's name. Those of several kernels can be joined.
std::string source_of(const kernel::simt::Kernel& kernel, Dialect dialect);

}  // namespace fusee::gpu
