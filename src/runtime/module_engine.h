#pragma once

#include "runtime/device.h"

namespace fusee {

/// Loads a module's parts on the options' device. Both arguments outlive the result.
std::unique_ptr<Engine> load_module(const Program& program, const LoadOptions& options);

}  // namespace fusee
