#pragma once

#include "runtime/program.h"

namespace fusee::cpu {

/// Joins ELF objects for x86-64 or AArch64 into code that runs at any page boundary, and that lists the named
/// functions. Functions that no object defines become imports.
Code link(const std::vector<std::string>& objects, const std::vector<std::string>& functions);

}  // namespace fusee::cpu
