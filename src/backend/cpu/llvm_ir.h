#pragma once

#include <llvm-c/Types.h>

#include "kernel/ir/ir.h"

namespace fusee::cpu {

/// Defines the function in an LLVM module.
void add_to_module(const kernel::Function& function, LLVMModuleRef module);

}  // namespace fusee::cpu
