#pragma once

#include "runtime/cpu/scheduler.h"

// What this CPU can do at best, measured with generated kernels. Each call takes some tens of milliseconds.

namespace fusee {

/// For multiply-adds of f32 in registers.
double measure_flops_per_second(Team team);

/// For reading the same `bytes` over and over, from whichever level of the memory holds that much.
double measure_bytes_per_second(int64_t bytes, Team team);

}  // namespace fusee
