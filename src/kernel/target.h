#pragma once

#include <string>

#include "core/dtype.h"

namespace fusee::kernel {

/// What schedules need to know about a processor.
struct Target {
  std::string name;
  int vector_bytes = 0;
  int vector_registers = 0;
  /// Which masked accesses cost no more than plain ones.
  bool has_masked_loads = false;
  bool has_masked_stores = false;
  int64_t level2_bytes = 0;

  int lanes(DType dtype = DType::f32) const { return vector_bytes / static_cast<int>(byte_size(dtype)); }
};

}  // namespace fusee::kernel
