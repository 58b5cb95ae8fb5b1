#pragma once

#include "runtime/program.h"

namespace fusee {

/// Gives each temporary a slot of the arena. Returns the arena's bytes at the sizes that were traced.
int64_t plan_memory(Program& program);

}  // namespace fusee
