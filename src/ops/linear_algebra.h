#pragma once

#include "dispatch/registry.h"

namespace fusee {

void define_linear_algebra(Registry& ops);

/// Has the call raise with `problem` unless all of LAPACK's status numbers in `info` are 0.
void check_status(const Tensor& info, const std::string& problem);

}  // namespace fusee
