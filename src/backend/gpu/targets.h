#pragma once

#include "backend/gpu/dialects.h"
#include "graph/target.h"

namespace fusee {
struct DeviceProperties;
}

namespace fusee::gpu {

/// What kernels are compiled for. It needs no device, so they can be compiled anywhere.
struct DeviceTarget {
  Target target;
  Dialect dialect = Dialect::cuda;
  /// CUDA's compute capability, as in 90.
  int architecture = 0;
  /// Of an OpenCL device that is at hand.
  std::string device_name;
};

/// The limits of the largest card of an architecture.
DeviceTarget cuda_target(int architecture);

/// The limits of a device that is at hand.
DeviceTarget target_of(const DeviceProperties& device);

}  // namespace fusee::gpu
