#pragma once

#include "runtime/cuda/device.h"

namespace fusee::cuda {

/// The device's context must be the thread's.
std::unique_ptr<Engine> make_engine(Gpu& gpu, const Program& program, const LoadOptions& options);

}  // namespace fusee::cuda
