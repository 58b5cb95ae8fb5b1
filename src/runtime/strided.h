// Tensors in the host's memory, however they are laid out.
#pragma once

#include <optional>

#include "runtime/call.h"

namespace fusee {

/// For a tensor from outside. NumPy has the same limit.
inline constexpr int most_dimensions = 64;

/// The bytes of all elements, unless a size is negative or they would be more than any machine has.
std::optional<size_t> checked_bytes(DType dtype, std::span<const int64_t> sizes);

/// The sizes must have passed that check.
TensorView row_major_view(void* data, DType dtype, std::vector<int64_t> sizes);
bool is_row_major(const TensorView& view);

/// Both have the same dtype and sizes.
void copy_elements(const TensorView& from, const TensorView& to);

}  // namespace fusee
