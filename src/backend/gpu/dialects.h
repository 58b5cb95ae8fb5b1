#pragma once

#include <span>
#include <string_view>

namespace fusee::gpu {

enum class Dialect { cuda, opencl };

/// Source that defines one name in each dialect. It is empty where the dialect's devices lack the operation.
struct Spelling {
  std::string_view name;
  std::string_view cuda;
  std::string_view opencl;

  std::string_view in(Dialect dialect) const { return dialect == Dialect::cuda ? cuda : opencl; }
};

/// The types and qualifiers that every kernel begins with.
const Spelling& prelude();

/// The functions that kernels may call. Each may use those before it.
std::span<const Spelling> spellings();

}  // namespace fusee::gpu
