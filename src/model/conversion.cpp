#include "model/conversion.h"

#include <cstring>

#include "core/error.h"
#include "runtime/strided.h"

namespace fusee {
namespace {

struct Limits {
  int64_t lowest;
  int64_t highest;
};

std::optional<Limits> limits_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return Limits{0, 1};
    case DType::u8:
      return Limits{0, UINT8_MAX};
    case DType::u16:
      return Limits{0, UINT16_MAX};
    case DType::u32:
      return Limits{0, UINT32_MAX};
    case DType::i8:
      return Limits{INT8_MIN, INT8_MAX};
    case DType::i16:
      return Limits{INT16_MIN, INT16_MAX};
    case DType::i32:
      return Limits{INT32_MIN, INT32_MAX};
    case DType::i64:
      return Limits{INT64_MIN, INT64_MAX};
    default:
      return std::nullopt;
  }
}

}  // namespace

std::shared_ptr<void> convert_integers(const Port& port, TensorView& input) {
  if (input.dtype == port.type.dtype || port.is_written || input.data == nullptr) return nullptr;
  const std::optional<Limits> from = limits_of(input.dtype);
  const std::optional<Limits> to = limits_of(port.type.dtype);
  if (!from || !to || !checked_bytes(DType::i64, input.sizes)) return nullptr;
  std::vector<std::byte> given(input.bytes());
  copy_elements(input, row_major_view(given.data(), input.dtype, input.sizes));
  const size_t from_size = byte_size(input.dtype);
  const size_t to_size = byte_size(port.type.dtype);
  const size_t count = given.size() / from_size;
  const auto converted = std::make_shared<std::vector<std::byte>>(count * to_size);
  for (size_t i = 0; i < count; ++i) {
    // All targets are little-endian.
    int64_t value = 0;
    std::memcpy(&value, &given[i * from_size], from_size);
    if (value > from->highest) value = from->lowest < 0 ? value + 2 * from->lowest : 1;
    require<BadInput>(value >= to->lowest && value <= to->highest,
                      "fusee: input '{}' has the value {}, but the model takes {} there.", port.name, value,
                      name_of(port.type.dtype));
    std::memcpy(&(*converted)[i * to_size], &value, to_size);
  }
  input = row_major_view(converted->data(), port.type.dtype, input.sizes);
  return converted;
}

}  // namespace fusee
