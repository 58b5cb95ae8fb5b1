#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/dtype.h"

namespace fusee {

/// A user's native kernel, which a program calls by itself and keeps alive.
struct LinkedKernel {
  /// Row-major elements in the host's memory.
  struct Buffer {
    void* data = nullptr;
    DType dtype = DType::f32;
    std::vector<int64_t> sizes;
  };
  using Buffers = std::span<const Buffer>;

  std::function<void(Buffers operands, Buffers results, std::span<const int64_t> integers)> run;
};

}  // namespace fusee
