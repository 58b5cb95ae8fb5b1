#include "core/dtype.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace fusee {
namespace {

struct Traits {
  std::string_view name;
  int64_t bytes;
};

constexpr std::array<Traits, 17> traits{{{"bool", 1},
                                         {"u8", 1},
                                         {"i8", 1},
                                         {"i16", 2},
                                         {"i32", 4},
                                         {"i64", 8},
                                         {"u16", 2},
                                         {"u32", 4},
                                         {"u64", 8},
                                         {"e4m3", 1},
                                         {"e5m2", 1},
                                         {"f16", 2},
                                         {"bf16", 2},
                                         {"f32", 4},
                                         {"f64", 8},
                                         {"c64", 8},
                                         {"c128", 16}}};

}  // namespace

std::string_view name_of(DType dtype) { return traits[static_cast<size_t>(dtype)].name; }

std::optional<DType> dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(traits, name, &Traits::name);
  if (found == traits.end()) return std::nullopt;
  return static_cast<DType>(found - traits.begin());
}

int64_t byte_size(DType dtype) { return traits[static_cast<size_t>(dtype)].bytes; }

DType promote(DType a, DType b) {
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  require<Unsupported>(low == high || low <= DType::u8 || !(is_fp8(low) || is_fp8(high) || is_wide_unsigned(high)),
                       "there is no promotion between {} and {}", name_of(low), name_of(high));
  if (low == DType::u8 && high == DType::i8) return DType::i16;
  if (low == DType::f16 && high == DType::bf16) return DType::f32;
  if (low == DType::f64 && high == DType::c64) return DType::c128;
  return high;
}

int64_t lowest_integer(DType dtype) { return is_signed_integer(dtype) ? -highest_integer(dtype) - 1 : 0; }

int64_t highest_integer(DType dtype) {
  if (dtype == DType::boolean) return 1;
  const int64_t bits = 8 * byte_size(dtype) - (is_signed_integer(dtype) ? 1 : 0);
  return INT64_MAX >> std::max<int64_t>(63 - bits, 0);
}

}  // namespace fusee
