#pragma once

#include "dispatch/registry.h"

namespace fusee {

void define_roi_align(Registry& ops);

}  // namespace fusee
