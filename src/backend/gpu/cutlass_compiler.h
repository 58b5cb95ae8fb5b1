#pragma once

#include "runtime/program.h"

namespace fusee::gpu {

/// Whether its headers are installed.
bool has_cutlass();

/// Gives each CUTLASS instance its machine code. That takes seconds, so a process does it once per instance.
void compile_cutlass(std::span<DeviceFunction> instances, int architecture);

}  // namespace fusee::gpu
