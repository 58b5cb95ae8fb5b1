// Launches a kernel whose parameters exceed CL_DEVICE_MAX_PARAMETER_SIZE, which may be as little as 128 of them.
//
// OpenCL 1.2 cannot keep a buffer's address in memory. So the kernel takes one buffer instead, the bundle: a table with
// an i64 for each parameter, and then a copy of each of its buffers. The table has the offsets of those copies, and the
// values of the integers. Buffers that the kernel may have written are copied back.
#pragma once

#include "runtime/program.h"

namespace fusee::opencl {

/// The function's source, rewritten to take a bundle.
std::string source_for_bundle(const DeviceFunction& function);

}  // namespace fusee::opencl
