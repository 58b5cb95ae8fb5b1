// Tensors in the files that users keep them in: safetensors, and NumPy's `.npy` and `.npz`.
#pragma once

#include <filesystem>

#include "runtime/call.h"

namespace fusee {

struct NamedTensor {
  /// Empty for that of a `.npy` file.
  std::string name;
  DType dtype = DType::f32;
  std::vector<int64_t> sizes;
  /// Row-major and little-endian.
  std::string bytes;

  TensorView view();
};

using NamedTensors = std::vector<NamedTensor>;

/// Tells the format from the contents. Throws BadFile, which calls the file `name`.
NamedTensors parse_tensors(std::string_view bytes, const std::string& name);
NamedTensors read_tensors(const std::filesystem::path& path);

/// Throws BadInput unless the extension names a format that can hold tensors of these dtypes.
void check_writable(const std::filesystem::path& path, const std::vector<DType>& dtypes);
/// After a failure, what was at `path` is still whole.
void write_tensors(const std::filesystem::path& path, const NamedTensors& tensors);

}  // namespace fusee
