#include "passes/analysis/elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace fusee {
namespace {

static_assert(std::endian::native == std::endian::little, "an element is taken to be the low bytes of a word");

/// The fields of a floating-point type of 8 or 16 bits.
struct NarrowFormat {
  int fraction_bits;
  int bias;
  uint64_t sign;
  bool has_infinity = true;

  /// What a number that is too large becomes. All greater magnitudes are NaN.
  uint64_t overflow() const { return has_infinity ? static_cast<uint64_t>(2 * bias + 1) << fraction_bits : sign - 2; }
};

NarrowFormat format_of(DType dtype) {
  if (dtype == DType::e4m3) return {3, 7, 0x80, false};
  if (dtype == DType::e5m2) return {2, 15, 0x80};
  return dtype == DType::f16 ? NarrowFormat{10, 15, 0x8000} : NarrowFormat{7, 127, 0x8000};
}

uint64_t narrow_bits(float value, NarrowFormat format) {
  const uint64_t sign = std::signbit(value) ? format.sign : 0;
  if (std::isnan(value)) return sign | (format.sign - 1);
  if (std::isinf(value)) return sign | format.overflow();
  const int exponent = std::max(std::ilogb(value), 1 - format.bias);
  const auto significand =
      static_cast<uint64_t>(std::nearbyint(std::ldexp(std::abs(value), format.fraction_bits - exponent)));
  // The significand's leading bit, or a carry out of it, adds to the exponent field.
  const uint64_t bits = (static_cast<uint64_t>(exponent + format.bias - 1) << format.fraction_bits) + significand;
  return sign | std::min(bits, format.overflow());
}

double narrow_value(uint64_t bits, NarrowFormat format) {
  const double sign = (bits & format.sign) != 0 ? -1 : 1;
  const uint64_t magnitude = bits & (format.sign - 1);
  if (magnitude > format.overflow()) return std::copysign(std::nan(""), sign);
  if (magnitude == format.overflow() && format.has_infinity) return sign * HUGE_VAL;
  const uint64_t field = std::max<uint64_t>(magnitude >> format.fraction_bits, 1);
  const uint64_t significand = magnitude - ((field - 1) << format.fraction_bits);
  return sign *
         std::ldexp(static_cast<double>(significand), static_cast<int>(field) - format.bias - format.fraction_bits);
}

/// Half precision and fp8 are reached by way of f32, as in PyTorch.
template <class Number>
uint64_t bits_as(Number value, DType dtype) {
  if (dtype == DType::f64) return std::bit_cast<uint64_t>(static_cast<double>(value));
  if (dtype == DType::f32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (is_float(dtype)) return narrow_bits(static_cast<float>(value), format_of(dtype));
  if (dtype == DType::boolean) return value != 0 ? 1 : 0;
  return static_cast<uint64_t>(static_cast<int64_t>(value));
}

std::optional<uint64_t> bits_of(const Attribute& value, DType dtype) {
  if (const auto* integer = std::get_if<Sym>(&value))
    return integer->is_constant() ? std::optional(bits_as(integer->constant(), dtype)) : std::nullopt;
  const double real = std::get<double>(value);
  if (!is_float(dtype) && dtype != DType::boolean && !(std::abs(real) < 0x1p63)) return std::nullopt;
  return bits_as(real, dtype);
}

Attribute value_of(uint64_t bits, DType dtype) {
  if (dtype == DType::f64) return std::bit_cast<double>(bits);
  if (dtype == DType::f32) return static_cast<double>(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  if (is_float(dtype)) return narrow_value(bits, format_of(dtype));
  const int64_t unused = 64 - 8 * byte_size(dtype);
  if (is_signed_integer(dtype)) return Sym(static_cast<int64_t>(bits << unused) >> unused);
  return Sym(static_cast<int64_t>(bits << unused >> unused));
}

}  // namespace

std::optional<Attribute> cast_fill(const Node& full, DType to) {
  if (full.type.dtype == DType::i64 && !full.number() && is_float(to) && !is_narrow_float(to)) return full.value();
  // The upper half of u64 is kept as negative numbers.
  if (full.type.dtype == DType::u64 && full.number() < 0) return std::nullopt;
  const std::optional<uint64_t> stored = bits_of(full.value(), full.type.dtype);
  const std::optional<uint64_t> cast = stored ? bits_of(value_of(*stored, full.type.dtype), to) : std::nullopt;
  if (!cast) return std::nullopt;
  return value_of(*cast, to);
}

std::optional<std::string> fill_bytes(const Node& full) {
  const std::optional<uint64_t> bits = bits_of(full.value(), full.type.dtype);
  if (!bits) return std::nullopt;
  return std::string(reinterpret_cast<const char*>(&*bits), byte_size(full.type.dtype));
}

Attribute fill_value(DType dtype, std::string_view bytes) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data(), byte_size(dtype));
  return value_of(bits, dtype);
}

Node* refill(Graph& graph, const Node& node) {
  if ((node.op != Prim::cast && !node.is(Family::view)) || node.operands[0]->op != Prim::full) return nullptr;
  const Node& full = *node.operands[0];
  const std::optional<Attribute> value = node.op == Prim::cast ? cast_fill(full, node.type.dtype) : full.value();
  return value ? graph.add(Prim::full, {}, {node.type.dtype, node.sizes(), *value}) : nullptr;
}

}  // namespace fusee
