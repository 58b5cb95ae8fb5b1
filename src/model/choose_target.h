#pragma once

#include "core/function_ref.h"
#include "format/description.h"
#include "runtime/device.h"

namespace fusee {

struct ChosenTarget {
  const TargetCode* code = nullptr;
  /// Null for the CPU.
  Device* device = nullptr;
};

/// The best that fits this machine: CUDA, OpenCL on a GPU, the CPU's widest instructions, and last OpenCL on the CPU.
/// `wanted` may narrow that to one target, or to "cpu" or "cuda". Throws Unsupported, saying why none fits.
/// `load` is called with the choice. If it fails for a device, as when the driver is too old or a library is missing,
/// the next best is tried.
ChosenTarget choose_target(
    const std::vector<TargetCode>& targets, const std::string& wanted,
    FunctionRef<void(const ChosenTarget&)> load = [](const ChosenTarget&) {});

/// The 90 of "sm_90", or nothing for another kind of target.
std::optional<int> cuda_architecture(std::string_view target);

}  // namespace fusee
