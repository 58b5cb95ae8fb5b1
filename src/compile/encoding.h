// Programs and sizes as bytes that only the same build reads back, which is all that the cache needs.
#pragma once

#include <string>

#include "runtime/program.h"

namespace fusee {

/// Leaves out the linked kernels.
std::string encode(const Program& program);
std::string encode(const Sym& size);

Program decode_program(const std::string& bytes);
Sym decode_size(const std::string& bytes);

}  // namespace fusee
