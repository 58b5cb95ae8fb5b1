#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace fusee {

// clang-format off
/// Within each category (bool, integer, floating point), a type comes before those that it is promoted to.
/// `e4m3` and `e5m2` are the two kinds of fp8, by their bits of exponent and mantissa. `e4m3` has no infinity.
/// `c64` and `c128` are complex. Only operators and a model's interface have them: graphs hold pairs of reals.
enum class DType : uint8_t {
  boolean, u8, i8, i16, i32, i64, u16, u32, u64, e4m3, e5m2, f16, bf16, f32, f64, c64, c128
};
// clang-format on

std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
int64_t byte_size(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::e4m3 && dtype <= DType::f64; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::c64; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }
constexpr bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::i8 && dtype <= DType::i64; }
constexpr bool is_wide_unsigned(DType dtype) { return dtype >= DType::u16 && dtype <= DType::u64; }
/// Floating point that is only stored, and widened to f32 for arithmetic.
constexpr bool is_narrow_float(DType dtype) { return is_fp8(dtype) || is_half(dtype); }

/// The type in which arithmetic on `dtype` is done.
constexpr DType compute_type(DType dtype) {
  if (dtype == DType::u16 || dtype == DType::u32) return DType::i64;
  return is_narrow_float(dtype) ? DType::f32 : dtype;
}

/// The type of a complex number's parts. Any other type stays.
constexpr DType part_type(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::c64 ? DType::f32 : DType::f64;
}

/// The narrowest type that holds both, as `torch.promote_types` chooses it. Throws Unsupported for fp8 beside another
/// type of floating point, and for u16, u32 or u64 beside another integer that is not u8, as PyTorch has no rule there.
DType promote(DType a, DType b);

/// The range of an integer or bool type, as far as i64 reaches.
int64_t lowest_integer(DType dtype);
int64_t highest_integer(DType dtype);

}  // namespace fusee
