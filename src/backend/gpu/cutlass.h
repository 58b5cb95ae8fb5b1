#pragma once

#include "runtime/program.h"

namespace fusee::gpu {

/// What the sizes must meet so that every access can take 16 bytes.
std::vector<Guard> cutlass_guards(const MatmulStep& step);

/// Whether there is a CUTLASS instance for it: its operands are halves, and the traced sizes meet the guards.
bool cutlass_serves(const MatmulStep& step);

/// The launch that does the step's work. Its instance is added to `functions`, unless it is there already.
LaunchStep cutlass_launch(const MatmulStep& step, std::vector<DeviceFunction>& functions);

}  // namespace fusee::gpu
