#pragma once

#include <optional>

#include "core/function_ref.h"
#include "kernel/ir/ir.h"

namespace fusee::kernel {

class Builder;

/// The result of an instruction. Where a scalar meets a vector, it stands for every lane.
struct Value {
  Builder* builder = nullptr;
  int id = -1;

  ValueType type() const;
  DType dtype() const { return type().dtype; }
  int lanes() const { return type().lanes; }
  /// A scalar of this value's dtype.
  Value like(double number) const;
};

using Mask = std::optional<Value>;

class Variable {
 public:
  explicit Variable(Value initial);

  Value get() const;
  void set(Value value) const;

 private:
  Value cell_;
};

/// Appends instructions to a function.
class Builder {
 public:
  explicit Builder(std::string name, bool for_gpu = false) : for_gpu(for_gpu), function_{std::move(name)} {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  const bool for_gpu;

  Value emit(Instruction instruction);
  const Instruction& instruction(Value value) const { return function_.body[value.id]; }
  Function finish() { return std::move(function_); }

  Value parameter(ValueType type = {});
  Value integer(int64_t value, DType dtype = DType::i64);
  Value number(double value, DType dtype);
  Value lane_numbers(int lanes, DType dtype);

  void repeat(Value begin, Value end, FunctionRef<void(Value)> body);
  void branch(Value condition, FunctionRef<void()> then, FunctionRef<void()> otherwise = [] {});
  /// A branch that is kept out of the way of the usual path.
  void rarely(Value condition, FunctionRef<void()> then);
  void call(std::string name, const std::vector<Value>& arguments);
  Value intrinsic(Intrinsic which, const std::vector<Value>& operands = {}, ValueType result = {});

 protected:
  Function function_;
};

Value arithmetic(Prim op, Value a);
Value arithmetic(Prim op, Value a, Value b);
inline Value operator+(Value a, Value b) { return arithmetic(Prim::add, a, b); }
inline Value operator-(Value a, Value b) { return arithmetic(Prim::sub, a, b); }
inline Value operator*(Value a, Value b) { return arithmetic(Prim::mul, a, b); }
inline Value operator/(Value a, Value b) { return arithmetic(Prim::div, a, b); }
inline Value operator&(Value a, Value b) { return arithmetic(Prim::bit_and, a, b); }
inline Value operator|(Value a, Value b) { return arithmetic(Prim::bit_or, a, b); }
inline Value operator^(Value a, Value b) { return arithmetic(Prim::bit_xor, a, b); }
inline Value operator<<(Value a, int bits) { return arithmetic(Prim::shift_left, a, a.like(bits)); }
inline Value operator>>(Value a, int bits) { return arithmetic(Prim::shift_right, a, a.like(bits)); }
inline Value operator<(Value a, Value b) { return arithmetic(Prim::less, a, b); }
inline Value operator<=(Value a, Value b) { return arithmetic(Prim::less_equal, a, b); }
inline Value operator!(Value a) { return arithmetic(Prim::bit_xor, a, a.like(1)); }
inline Value operator+(Value a, double b) { return a + a.like(b); }
inline Value operator*(Value a, double b) { return a * a.like(b); }
inline Value equal(Value a, Value b) { return arithmetic(Prim::equal, a, b); }
inline Value is_nan(Value a) { return arithmetic(Prim::not_equal, a, a); }

Value fma(Value a, Value b, Value c);
/// Subnormal factors and sums may count as zero.
Value dot_pairs(Value a, Value b, Value sums);
Value dot_bytes(Value a, Value b, Value sums, bool a_has_sign);
/// The sums must fit.
Value byte_pairs(Value a, Value b);
Value sum_of_pairs(Value a);
Value byte_matrices(Value a, Value b, Value sums);
Value quotient(Value a, Value b);
Value select(Value condition, Value if_true, Value if_false);
/// These two give `a` if either is NaN.
inline Value larger(Value a, Value b) { return select(a < b, b, a); }
inline Value smaller(Value a, Value b) { return select(b < a, b, a); }
Value cast(Value value, DType dtype);
Value bitcast(Value value, DType dtype);
Value call_libm(std::string name, const std::vector<Value>& operands);

Value splat(Value value, int lanes);
Value shuffle(Value a, Value b, std::vector<int> picks);
Value lookup(Value table, Value lanes);
Value lookup_bytes(Value table, Value words);
/// The lower (0) or upper (1) half of a vector's lanes. Half of two lanes is a scalar.
Value half_of(Value vector, int which);
Value extract(Value vector, Value lane);
Value extract(Value vector, int lane);
/// A vector of these scalars. Only for GPUs, where it costs nothing.
Value vector_of(const std::vector<Value>& scalars);
Value any(Value mask);
Value sum_of_lanes(Value vector);

Value advance(Value pointer, Value bytes);
Value advance(Value pointer, int64_t bytes);
Value load(Value pointer, ValueType type, const Mask& mask = {}, bool never_changes = false, int alignment = 1);
void store(Value pointer, Value value, const Mask& mask = {}, int alignment = 1);
Value gather(Value pointer, Value offsets, DType dtype, const Mask& mask);
void scatter(Value pointer, Value offsets, Value value, const Mask& mask);
void prefetch(Value pointer, int cache_level);

}  // namespace fusee::kernel
