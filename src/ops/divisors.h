#pragma once

#include "dispatch/registry.h"

namespace fusee {

void define_divisors(Registry& ops);

}  // namespace fusee
