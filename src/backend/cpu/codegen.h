#pragma once

#include <span>

#include "backend/cpu/targets.h"
#include "kernel/ir/ir.h"
#include "runtime/program.h"

namespace fusee::cpu {

/// Machine code for the functions, which `Code::functions` lists in the same order.
Code generate_code(std::span<const kernel::Function> functions, const InstructionSet& set);

}  // namespace fusee::cpu
