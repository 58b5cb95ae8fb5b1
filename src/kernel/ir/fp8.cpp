#include "kernel/ir/fp8.h"

#include <bit>

namespace fusee::kernel {

// By way of f16, for which every device has an instruction that also takes care of subnormals.
Value widen_fp8(Value value) {
  const Value bits = cast(bitcast(value, DType::i8), DType::i16);
  const auto as_f16 = [](Value half) { return cast(bitcast(half, DType::f16), DType::f32); };
  if (value.dtype() == DType::e5m2) return as_f16(bits << 8);
  // The exponent's fifth bit is set for NaN alone: only its magnitude carries when 1 is added. The bias is off by 8.
  const Value magnitude = bits & bits.like(0x7f);
  const Value fifth_bit = (magnitude + 1) & bits.like(0x80);
  return as_f16(((bits & bits.like(-0x100)) | fifth_bit | magnitude) << 7) * 256;
}

Value round_to_fp8(Value value, DType dtype) {
  const bool is_e4m3 = dtype == DType::e4m3;
  const int dropped_bits = is_e4m3 ? 20 : 21;
  const Value bits = bitcast(value, DType::i32);
  const auto bits_of = [&](float number) { return bits.like(std::bit_cast<int32_t>(number)); };
  // 65536 comes out as the code of e5m2's infinity.
  const Value magnitude = smaller(bits & bits.like(INT32_MAX), bits_of(is_e4m3 ? 448 : 65536));
  const Value smallest_normal = bits_of(is_e4m3 ? 0x1p-6 : 0x1p-14);
  const Value power = larger(magnitude & bits.like(0xff << 23), smallest_normal);
  // In a sum with this, the last bit is worth one step of fp8, so the addition rounds and counts the steps.
  const Value rounder = power + (dropped_bits << 23);
  const Value steps = bitcast(bitcast(magnitude, DType::f32) + bitcast(rounder, DType::f32), DType::i32) - rounder;
  const Value code = select(is_nan(value), bits.like(0x7f), steps + ((power - smallest_normal) >> dropped_bits));
  return bitcast(cast(code | ((bits >> 24) & bits.like(0x80)), DType::i8), dtype);
}

}  // namespace fusee::kernel
