#pragma once

#include <string>
#include <vector>

#include "graph/target.h"

namespace fusee::cpu {

struct InstructionSet {
  Target target;
  /// As LLVM names them.
  const char* triple;
  const char* processor;
  const char* features;
};

/// Throws, listing the names, if there is no such set.
InstructionSet instruction_set_named(const std::string& name);

/// The best that the host has, and that FUSEE_CPU allows.
InstructionSet default_instruction_set();

}  // namespace fusee::cpu
