#include "arithmetic.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "core/error.h"

namespace fusee::simulator {
namespace {

using kernel::Instruction;
using kernel::Intrinsic;
using kernel::Op;

float as_f32(Word word) { return std::bit_cast<float>(static_cast<uint32_t>(word)); }

Word round_to_f16(float value) {
  const Word sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7fff;
  if (std::abs(value) >= 65520) return sign | 0x7c00;
  const int exponent = std::max(std::ilogb(value), -14);
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(std::abs(value), 10 - exponent)));
}

float widen_f16(Word bits) {
  const Word rest = (bits & 0x7fff) << 13;
  const float size = (bits & 0x7c00) == 0x7c00 ? as_f32(rest | 0x7f800000) : as_f32(rest) * 0x1p112f;
  return (bits & 0x8000) != 0 ? -size : size;
}

float widen_e4m3(Word bits) {
  return (bits & 0x7f) == 0x7f ? NAN : widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 0x1p8f;
}

/// The operands and the result of an instruction, seen as numbers of type T.
template <class T>
struct Numbers {
  std::span<const Word* const> in;
  std::span<Word> out;

  static Word word(float value) { return std::bit_cast<uint32_t>(value); }
  static Word word(double value) { return std::bit_cast<Word>(value); }
  static Word word(std::integral auto value) { return value; }

  T at(size_t operand, size_t thread) const {
    if constexpr (std::is_same_v<T, float>) {
      return as_f32(in[operand][thread]);
    } else {
      return std::bit_cast<T>(in[operand][thread]);
    }
  }

  template <class F>
  void map(F f) const {
    for (size_t i = 0; i < out.size(); ++i) {
      if constexpr (std::is_invocable_v<F, T>) {
        out[i] = word(f(at(0, i)));
      } else if constexpr (std::is_invocable_v<F, T, T>) {
        out[i] = word(f(at(0, i), at(1, i)));
      } else {
        out[i] = word(f(at(0, i), at(1, i), at(2, i)));
      }
    }
  }

  bool compare(Prim op) const {
    if (op == Prim::equal) map(std::equal_to<T>());
    if (op == Prim::not_equal) map(std::not_equal_to<T>());
    if (op == Prim::less) map(std::less<T>());
    if (op == Prim::less_equal) map(std::less_equal<T>());
    return traits_of(op).domain == Domain::comparison;
  }
};

template <class T>
void call_libm(const std::string& name, const Numbers<T>& numbers) {
  void* function = dlsym(RTLD_DEFAULT, name.c_str());
  require(function != nullptr, "there is no function {}", name);
  if (numbers.in.size() == 1) return numbers.map(reinterpret_cast<T (*)(T)>(function));
  numbers.map(reinterpret_cast<T (*)(T, T)>(function));
}

template <class T>
void compute_real(const Instruction& instruction, const Numbers<T>& numbers) {
  if (instruction.op == Op::fma) return numbers.map([](T a, T b, T c) { return std::fma(a, b, c); });
  if (instruction.op == Op::libm) return call_libm(instruction.name, numbers);
  if (numbers.compare(instruction.prim)) return;
  switch (instruction.prim) {
    case Prim::add:
      return numbers.map(std::plus<T>());
    case Prim::sub:
      return numbers.map(std::minus<T>());
    case Prim::mul:
      return numbers.map(std::multiplies<T>());
    case Prim::div:
      return numbers.map(std::divides<T>());
    case Prim::neg:
      return numbers.map(std::negate<T>());
    case Prim::abs:
      return numbers.map([](T a) { return std::abs(a); });
    case Prim::round:
      return numbers.map([](T a) { return std::rint(a); });
    default:
      return call_libm(std::string(traits_of(instruction.prim).name) + (sizeof(T) == 4 ? "f" : ""), numbers);
  }
}

/// Inactive threads compute too, so nothing here may trap.
void compute_integer(Prim op, const Numbers<int64_t>& numbers) {
  if (numbers.compare(op)) return;
  switch (op) {
    case Prim::add:
      return numbers.map(std::plus<Word>());
    case Prim::sub:
      return numbers.map(std::minus<Word>());
    case Prim::mul:
      return numbers.map(std::multiplies<Word>());
    case Prim::neg:
      return numbers.map(std::negate<Word>());
    case Prim::abs:
      return numbers.map([](int64_t a) { return a < 0 ? -Word(a) : Word(a); });
    case Prim::div:
      return numbers.map([](int64_t a, int64_t b) { return b == 0 || b == -1 ? -Word(a) : Word(a / b); });
    case Prim::rem:
      return numbers.map([](int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; });
    case Prim::bit_and:
      return numbers.map(std::bit_and<Word>());
    case Prim::bit_or:
      return numbers.map(std::bit_or<Word>());
    case Prim::bit_xor:
      return numbers.map(std::bit_xor<Word>());
    case Prim::shift_left:
      return numbers.map([](Word a, Word count) { return count < 64 ? a << count : 0; });
    case Prim::shift_right:
      return numbers.map([](int64_t a, Word count) { return a >> std::min<Word>(count, 63); });
    default:
      fail("there is no {} of integers", traits_of(op).name);
  }
}

/// PTX saturates, and makes NaN 0.
int64_t to_integer(double value, DType dtype) {
  if (std::isnan(value)) return 0;
  if (value >= static_cast<double>(highest_integer(dtype))) return highest_integer(dtype);
  return static_cast<int64_t>(std::max(value, static_cast<double>(lowest_integer(dtype))));
}

void convert(DType from, DType to, const Numbers<Word>& words) {
  if (is_float(from) && is_float(to)) return words.map([&](Word a) { return word_of_real(to, real_of(from, a)); });
  if (is_float(from)) return words.map([&](Word a) { return to_integer(real_of(from, a), to); });
  if (to == DType::f32) return words.map([](int64_t a) { return static_cast<float>(a); });
  if (to == DType::f64) return words.map([](int64_t a) { return static_cast<double>(a); });
  words.map([](Word a) { return a; });
}

void compute_intrinsic(Intrinsic which, DType dtype, const Numbers<Word>& words) {
  const int bits = 8 * static_cast<int>(byte_size(dtype));
  const Word mask = ~Word{0} >> (64 - bits);
  if (which == Intrinsic::multiply_high)
    return words.map([&](Word a, Word b) { return static_cast<Word>(__uint128_t{a & mask} * (b & mask) >> bits); });
  if (which == Intrinsic::shift_unsigned)
    return words.map([&](Word a, Word count) { return count < 64 ? (a & mask) >> count : 0; });
  words.map([](Word a) { return as_f32(a) < FLT_MIN_EXP - 1 ? 0.f : std::exp2(as_f32(a)); });
}

}  // namespace

Word word_of_bits(DType dtype, uint64_t bits) {
  const int spare = 64 - 8 * static_cast<int>(byte_size(dtype));
  return is_signed_integer(dtype) ? static_cast<int64_t>(bits << spare) >> spare : bits << spare >> spare;
}

Word word_of_real(DType dtype, double value) {
  if (dtype == DType::f64) return std::bit_cast<Word>(value);
  const Word bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == DType::f32) return bits;
  if (dtype == DType::f16) return round_to_f16(static_cast<float>(value));
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

double real_of(DType dtype, Word word) {
  if (dtype == DType::f64) return std::bit_cast<double>(word);
  if (is_fp8(dtype)) return dtype == DType::e4m3 ? widen_e4m3(word) : widen_f16(word << 8);
  return dtype == DType::f16 ? widen_f16(word) : as_f32(dtype == DType::bf16 ? word << 16 : word);
}

void compute(const Instruction& instruction, DType from, std::span<const Word* const> operands,
             std::span<Word> result) {
  const DType to = instruction.type.dtype;
  const Numbers<Word> words{operands, result};
  switch (instruction.op) {
    case Op::select:
      return words.map([](Word condition, Word a, Word b) { return condition != 0 ? a : b; });
    case Op::advance:
      return words.map(std::plus<Word>());
    case Op::quotient:
      words.map([mask = ~Word{0} >> (64 - 8 * byte_size(to))](Word a, Word b) {
        return (b & mask) == 0 ? mask : (a & mask) / (b & mask);
      });
      break;
    case Op::cast:
      convert(from, to, words);
      break;
    case Op::bitcast:
      operands.size() == 1 ? words.map([](Word a) { return a; })
                           : words.map([](Word low, Word high) { return (low & 0xffff) | high << 16; });
      break;
    case Op::intrinsic:
      compute_intrinsic(instruction.intrinsic, to, words);
      break;
    case Op::arithmetic:
    case Op::fma:
    case Op::libm:
      require(!is_half(from), "a GPU has no arithmetic in {}", name_of(from));
      if (from == DType::f32) return compute_real<float>(instruction, {operands, result});
      if (from == DType::f64) return compute_real<double>(instruction, {operands, result});
      compute_integer(instruction.prim, {operands, result});
      break;
    default:
      fail("only a CPU has this instruction");
  }
  const int spare = 64 - 8 * static_cast<int>(byte_size(to));
  if (spare == 0) return;
  const bool has_sign = is_signed_integer(to);
  for (Word& word : result) word = has_sign ? static_cast<int64_t>(word << spare) >> spare : word << spare >> spare;
}

}  // namespace fusee::simulator
