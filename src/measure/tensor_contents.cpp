#include "measure/tensor_contents.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/strided.h"

namespace fusee::tune {
namespace {

int mantissa_bits(DType dtype) {
  constexpr int from_e4m3_on[] = {3, 2, 10, 7, 23, 52};
  return from_e4m3_on[static_cast<int>(dtype) - static_cast<int>(DType::e4m3)];
}

int exponent_bits(DType dtype) { return static_cast<int>(8 * byte_size(dtype)) - 1 - mantissa_bits(dtype); }
uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }

/// Elements are random bits, less those that are not kept, plus those that are set.
struct Pattern {
  uint64_t kept = 0;
  uint64_t set = 0;
};

Pattern pattern_for(DType dtype, bool may_be_indices) {
  if (is_float(dtype)) {
    // From a half to one, with either sign.
    const int mantissa = mantissa_bits(dtype);
    const int exponent = exponent_bits(dtype);
    return {low_bits(mantissa) | uint64_t{1} << (mantissa + exponent), (low_bits(exponent - 1) - 1) << mantissa};
  }
  if (dtype == DType::boolean) return {0, 1};
  if (may_be_indices) return {};
  // Words of packed weights: with these bytes they are ordinary numbers in f32, bf16 and fp8.
  return dtype == DType::i64 ? Pattern{0, 1} : Pattern{0x83838383, 0x3c3c3c3c};
}

double value_of(DType dtype, uint64_t bits) {
  if (dtype == DType::f32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (dtype == DType::f64) return std::bit_cast<double>(bits);
  const int unused = 64 - static_cast<int>(8 * byte_size(dtype));
  if (is_signed_integer(dtype)) return static_cast<double>(static_cast<int64_t>(bits << unused) >> unused);
  if (!is_float(dtype)) return static_cast<double>(bits);
  const int mantissa = mantissa_bits(dtype);
  const uint64_t top = low_bits(exponent_bits(dtype));
  const uint64_t exponent = bits >> mantissa & top;
  const uint64_t fraction = bits & low_bits(mantissa);
  if (exponent == top && (dtype != DType::e4m3 || fraction == low_bits(mantissa))) return NAN;
  const double magnitude = std::ldexp(static_cast<double>(fraction + (exponent == 0 ? 0 : uint64_t{1} << mantissa)),
                                      static_cast<int>(std::max<uint64_t>(exponent, 1) - top / 2) - mantissa);
  return bits >> (63 - unused) != 0 ? -magnitude : magnitude;
}

}  // namespace

std::vector<std::byte> made_up_elements(DType dtype, size_t bytes, uint32_t seed, bool may_be_indices) {
  Pattern pattern = pattern_for(dtype, may_be_indices);
  for (int64_t bits = 8 * byte_size(dtype); bits < 64; bits *= 2) {
    const uint64_t own = low_bits(static_cast<int>(bits));
    pattern = {(pattern.kept & own) | pattern.kept << bits, (pattern.set & own) | pattern.set << bits};
  }
  std::vector<std::byte> elements(bytes + sizeof(uint64_t));
  uint64_t state = (seed + uint64_t{1}) * 0x9e3779b97f4a7c15;
  for (size_t offset = 0; offset < bytes; offset += sizeof state) {
    // Marsaglia's xorshift: the library's generators would take most of a trial's time.
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    const uint64_t word = (state & pattern.kept) | pattern.set;
    std::memcpy(&elements[offset], &word, sizeof word);
  }
  elements.resize(bytes);
  return elements;
}

std::vector<double> values_of(const TensorView& view) {
  const auto size = static_cast<size_t>(byte_size(view.dtype));
  std::vector<std::byte> bytes(checked_bytes(view.dtype, view.sizes).value_or(0));
  copy_elements(view, row_major_view(bytes.data(), view.dtype, view.sizes));
  std::vector<double> values(bytes.size() / size);
  bytes.resize(bytes.size() + sizeof(uint64_t));
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], sizeof bits);
    values[i] = value_of(view.dtype, bits & ~uint64_t{0} >> (64 - 8 * size));
  }
  return values;
}

bool agree(DType dtype, std::span<const double> got, std::span<const double> expected) {
  double largest = 0;
  for (const double value : expected) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  // A narrow result may round the other way, as may a quantised one.
  const double bound = is_narrow_float(dtype) ? std::ldexp(largest, -mantissa_bits(dtype))
                       : dtype == DType::f32  ? 1e-4 * largest
                       : dtype == DType::f64  ? 1e-12 * largest
                       : dtype == DType::i8   ? 1
                                              : 0;
  return std::ranges::equal(got, expected, [&](double a, double b) {
    return a == b || std::abs(a - b) <= bound || (std::isnan(a) && std::isnan(b));
  });
}

}  // namespace fusee::tune
