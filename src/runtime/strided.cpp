#include "runtime/strided.h"

#include <algorithm>
#include <cstring>

namespace fusee {

std::optional<size_t> checked_bytes(DType dtype, std::span<const int64_t> sizes) {
  constexpr int64_t most_bytes = int64_t{1} << 46;
  int64_t bytes = byte_size(dtype);
  // An empty tensor's other sizes count too, since its strides multiply them.
  for (int64_t size : sizes)
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes) || bytes > most_bytes)
      return std::nullopt;
  return std::ranges::count(sizes, 0) != 0 ? 0 : bytes;
}

TensorView row_major_view(void* data, DType dtype, std::vector<int64_t> sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim > 1; --dim) strides[dim - 2] = strides[dim - 1] * sizes[dim - 1];
  return {static_cast<std::byte*>(data), dtype, std::move(sizes), std::move(strides)};
}

bool is_row_major(const TensorView& view) {
  if (std::ranges::count(view.sizes, 0) != 0) return true;
  int64_t expected = 1;
  for (size_t dim = view.sizes.size(); dim-- > 0; expected *= view.sizes[dim])
    if (view.sizes[dim] != 1 && view.strides[dim] != expected) return false;
  return true;
}

void copy_elements(const TensorView& from, const TensorView& to) {
  if (std::ranges::count(from.sizes, 0) != 0) return;
  const int64_t element = byte_size(from.dtype);
  // The innermost dimensions that are dense in both are one run.
  size_t outer = from.sizes.size();
  int64_t run = 1;
  for (; outer > 0 && (from.sizes[outer - 1] == 1 || (from.strides[outer - 1] == run && to.strides[outer - 1] == run));
       --outer)
    run *= from.sizes[outer - 1];

  std::vector<int64_t> position(outer);
  for (int64_t source = 0, target = 0;;) {
    std::memcpy(to.data + target * element, from.data + source * element, run * element);
    size_t dim = outer;
    for (; dim > 0 && position[dim - 1] + 1 == from.sizes[dim - 1]; --dim) {
      source -= position[dim - 1] * from.strides[dim - 1];
      target -= std::exchange(position[dim - 1], 0) * to.strides[dim - 1];
    }
    if (dim == 0) return;
    ++position[dim - 1];
    source += from.strides[dim - 1];
    target += to.strides[dim - 1];
  }
}

}  // namespace fusee
