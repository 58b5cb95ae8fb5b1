#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace fusee {

/// Within each category (bool, integer, floating point), narrower types come first.
enum class DType : uint8_t { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64 };

std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
int64_t byte_size(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::f16; }
constexpr bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::i8 && dtype <= DType::i64; }

/// The type in which arithmetic on `dtype` is done.
constexpr DType compute_type(DType dtype) { return is_half(dtype) ? DType::f32 : dtype; }

/// The narrowest type that holds both, as `torch.promote_types` chooses it.
DType promote(DType a, DType b);

/// The range of an integer or bool type.
int64_t lowest_integer(DType dtype);
int64_t highest_integer(DType dtype);

}  // namespace fusee
