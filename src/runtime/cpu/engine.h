#pragma once

#include "runtime/device.h"

namespace fusee {

std::unique_ptr<Engine> load_on_cpu(const Program& program, const LoadOptions& options);

}  // namespace fusee
