#pragma once

#include <optional>
#include <string>

#include "core/dtype.h"

namespace fusee {

/// What schedules need to know about a GPU.
struct GpuLimits {
  int processors = 1;
  /// The most that a block may have. The threads are a power of two.
  int threads = 1;
  int64_t shared_bytes = 0;
  bool has_f64 = true;
  bool has_64_bit_atomics = true;
  /// Of a scatter's writes to one place the last must win, as it does for CPU tensors.
  bool orders_scatters = true;
  /// Runs of 32 threads can `exchange` values.
  bool has_warps = false;
  /// With them come `load_fragments`, and copies that really run in the background.
  bool has_tensor_cores = false;
  /// cuBLASLt multiplies fp8 there.
  bool has_fp8_cores = false;
  /// Blocks can read each other's shared memory, and kernels can start before the last one ends.
  bool has_clusters = false;
};

inline constexpr int warp_size = 32;

/// What passes and schedules need to know about a processor.
struct Target {
  std::string name;
  int vector_bytes = 0;
  int vector_registers = 0;
  /// Which masked accesses cost no more than plain ones.
  bool has_masked_loads = false;
  bool has_masked_stores = false;
  int64_t level2_bytes = 0;
  /// On a GPU, a vector is the elements that one thread takes with one load.
  std::optional<GpuLimits> gpu;
  /// Whether matmuls in bf16 use `Op::dot_pairs`. Emulated, that code can be tested on a processor without it.
  enum class Bf16Pairs : uint8_t { none, native, emulated } bf16_pairs = Bf16Pairs::none;
  /// How it multiplies bytes: `Op::byte_pairs`, or `Op::dot_bytes` without or with a sign on the first operand.
  enum class ByteDots : uint8_t { none, pairs, quads, signed_quads } byte_dots = ByteDots::none;
  /// Whether it has AMX, and so `Op::matrix`.
  bool has_matrix_unit = false;
  /// Whether it has Arm's i8mm, and so `Op::byte_matrices`.
  bool has_byte_matrices = false;

  bool is_gpu() const { return gpu.has_value(); }
  int lanes(DType dtype = DType::f32) const { return vector_bytes / static_cast<int>(byte_size(dtype)); }
};

inline Target gpu_target(std::string name, const GpuLimits& gpu) {
  return {.name = std::move(name), .vector_bytes = 16, .has_masked_stores = true, .gpu = gpu};
}

}  // namespace fusee
