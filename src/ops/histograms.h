#pragma once

#include "dispatch/registry.h"

namespace fusee {

void define_histograms(Registry& ops);

}  // namespace fusee
