#pragma once

#include "dispatch/registry.h"

namespace fusee {

void define_gradients(Registry& ops);

}  // namespace fusee
