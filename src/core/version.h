#pragma once

namespace fusee {

/// CMake takes it from pyproject.toml.
extern const char* const version;

}  // namespace fusee
