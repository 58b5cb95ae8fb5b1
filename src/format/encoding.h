// Programs, descriptions and sizes as the tables of fusee.fbs. Decoding throws BadFile if the bytes are malformed. They
// must be aligned to 8.
#pragma once

#include <string>

#include "format/description.h"
#include "runtime/program.h"

namespace fusee {

/// Leaves out the linked kernels.
std::string encode(const Program& program);
std::string encode(const Description& description);
std::string encode(const Sym& size);

Program decode_program(std::string_view bytes);
Description decode_description(std::string_view bytes);
Sym decode_size(std::string_view bytes);

}  // namespace fusee
