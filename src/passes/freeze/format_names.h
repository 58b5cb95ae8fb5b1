#pragma once

#include <string_view>

namespace fusee {

/// What `quantize` may be.
inline constexpr std::string_view weight_format_names[] = {"bf16", "int8", "int4", "fp8"};

}  // namespace fusee
