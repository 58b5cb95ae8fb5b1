#pragma once

#include "runtime/program.h"

namespace fusee::gpu {

/// Whether there is a CUTLASS instance for it: half-precision operands, and 16 bytes for every access.
bool cutlass_serves(const MatmulStep& step);

/// The launch that does the step's work. Its instance is added to `functions`, unless it is there already.
LaunchStep cutlass_launch(const MatmulStep& step, std::vector<DeviceFunction>& functions);

}  // namespace fusee::gpu
