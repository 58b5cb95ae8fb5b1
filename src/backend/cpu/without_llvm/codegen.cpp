#include "backend/cpu/codegen.h"

#include "core/error.h"

namespace fusee::cpu {

Code generate_code(std::span<const kernel::Function>, const InstructionSet&) {
  fail(
      "fusee: this build has no LLVM (FUSEE_LLVM=OFF), so it cannot compile for the CPU. Move the tensors to a GPU, or "
      "build Fusee with LLVM.");
}

}  // namespace fusee::cpu
