#pragma once

#include "runtime/device.h"

namespace fusee::opencl {

/// With `copies`, the device is treated as having memory of its own, whatever it says.
std::unique_ptr<Device> open(int index, bool copies);

}  // namespace fusee::opencl
