#include "kernel/ir/builder.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "kernel/ir/fp8.h"

namespace fusee::kernel {
namespace {

std::vector<int> ids_of(const std::vector<Value>& values) {
  std::vector<int> ids(values.size());
  std::ranges::transform(values, ids.begin(), &Value::id);
  return ids;
}

/// An instruction that works lane by lane, on as many lanes as its widest operand has.
Value lanewise(Op op, DType dtype, std::vector<Value> operands, Prim prim = Prim::add) {
  const int lanes = std::ranges::max(operands, {}, &Value::lanes).lanes();
  for (Value& operand : operands) operand = splat(operand, lanes);
  return operands[0].builder->emit({.op = op, .type = {dtype, lanes}, .operands = ids_of(operands), .prim = prim});
}

Value access_memory(Op op, ValueType type, std::vector<Value> operands, const Mask& mask, bool never_changes = false,
                    int alignment = 1) {
  if (mask) operands.push_back(splat(*mask, type.lanes));
  return operands[0].builder->emit(
      {.op = op, .type = type, .operands = ids_of(operands), .integer = never_changes, .alignment = alignment});
}

/// A bool takes a byte in memory.
DType stored_as(DType dtype) { return dtype == DType::boolean ? DType::u8 : dtype; }

Value widen_bf16(Value value) { return bitcast(cast(bitcast(value, DType::i16), DType::i32) << 16, DType::f32); }

Value round_to_bf16(Value value) {
  const Value bits = bitcast(value, DType::i32);
  const Value to_even = (bits + ((bits >> 16) & bits.like(1)) + 0x7fff) >> 16;
  return bitcast(cast(select(is_nan(value), bits.like(0x7fc0), to_even), DType::i16), DType::bf16);
}

/// Processors convert only to integers with a sign, which end at 2^63.
Value truncate_to_u64(Value value) {
  const Value limit = value.like(0x1p63);
  const Value upper = cast(value - limit, DType::i64) ^ value.builder->integer(INT64_MIN);
  return cast(select(value < limit, cast(value, DType::i64), upper), DType::u64);
}

}  // namespace

ValueType Value::type() const { return builder->instruction(*this).type; }
Value Value::like(double number) const { return builder->number(number, dtype()); }

Variable::Variable(Value initial) : cell_(initial.builder->emit({.op = Op::variable, .type = initial.type()})) {
  set(initial);
}
Value Variable::get() const {
  return cell_.builder->emit({.op = Op::get, .type = cell_.type(), .operands = {cell_.id}});
}
void Variable::set(Value value) const {
  cell_.builder->emit({.op = Op::set, .operands = {cell_.id, splat(value, cell_.lanes()).id}});
}

Value Builder::emit(Instruction instruction) {
  function_.body.push_back(std::move(instruction));
  return {this, static_cast<int>(function_.body.size()) - 1};
}

Value Builder::parameter(ValueType type) {
  return emit({.op = Op::parameter, .type = type, .integer = std::ssize(function_.body)});
}

Value Builder::integer(int64_t value, DType dtype) {
  return emit({.op = Op::constant, .type = {dtype}, .integer = dtype == DType::boolean ? value != 0 : value});
}

Value Builder::number(double value, DType dtype) {
  if (!is_float(dtype)) return integer(static_cast<int64_t>(value), dtype);
  return cast(emit({.op = Op::constant, .type = {compute_type(dtype)}, .real = value}), dtype);
}

Value Builder::lane_numbers(int lanes, DType dtype) { return emit({.op = Op::lane_numbers, .type = {dtype, lanes}}); }

void Builder::repeat(Value begin, Value end, FunctionRef<void(Value)> body) {
  body(emit({.op = Op::loop, .type = end.type(), .operands = {begin.id, end.id}}));
  emit({.op = Op::end});
}

void Builder::branch(Value condition, FunctionRef<void()> then, FunctionRef<void()> otherwise) {
  emit({.op = Op::branch, .operands = {condition.id}});
  then();
  emit({.op = Op::otherwise});
  otherwise();
  emit({.op = Op::end});
}

void Builder::rarely(Value condition, FunctionRef<void()> then) {
  const size_t position = function_.body.size();
  branch(condition, then);
  function_.body[position].integer = 1;
}

void Builder::call(std::string name, const std::vector<Value>& arguments) {
  emit({.op = Op::call, .operands = ids_of(arguments), .name = std::move(name)});
}

Value Builder::intrinsic(Intrinsic which, const std::vector<Value>& operands, ValueType result) {
  return emit({.op = Op::intrinsic, .type = result, .operands = ids_of(operands), .intrinsic = which});
}

Value arithmetic(Prim op, Value a) { return lanewise(Op::arithmetic, a.dtype(), {a}, op); }

Value arithmetic(Prim op, Value a, Value b) {
  require(a.dtype() == b.dtype(), "a kernel's {} mixes {} and {}", traits_of(op).name, name_of(a.dtype()),
          name_of(b.dtype()));
  return lanewise(Op::arithmetic, traits_of(op).domain == Domain::comparison ? DType::boolean : a.dtype(), {a, b}, op);
}

Value fma(Value a, Value b, Value c) { return lanewise(Op::fma, a.dtype(), {a, b, c}); }
Value dot_pairs(Value a, Value b, Value sums) { return lanewise(Op::dot_pairs, DType::f32, {a, b, sums}); }
Value dot_bytes(Value a, Value b, Value sums, bool a_has_sign) {
  return a.builder->emit({.op = Op::dot_bytes,
                          .type = a.type(),
                          .operands = ids_of({a, splat(b, a.lanes()), sums}),
                          .integer = a_has_sign});
}

Value byte_pairs(Value a, Value b) {
  return a.builder->emit(
      {.op = Op::byte_pairs, .type = {DType::i16, 2 * a.lanes()}, .operands = ids_of({a, splat(b, a.lanes())})});
}

Value sum_of_pairs(Value a) {
  return a.builder->emit({.op = Op::sum_of_pairs, .type = {DType::i32, a.lanes() / 2}, .operands = {a.id}});
}

Value byte_matrices(Value a, Value b, Value sums) { return lanewise(Op::byte_matrices, DType::i32, {a, b, sums}); }

Value quotient(Value a, Value b) { return lanewise(Op::quotient, a.dtype(), {a, b}); }

Value select(Value condition, Value if_true, Value if_false) {
  if (!if_true.type().is_pointer) return lanewise(Op::select, if_true.dtype(), {condition, if_true, if_false});
  return condition.builder->emit(
      {.op = Op::select, .type = pointer_type, .operands = ids_of({condition, if_true, if_false})});
}

Value cast(Value value, DType dtype) {
  const DType from = value.dtype();
  if (from == dtype) return value;
  // Half precision and fp8 are reached only through f32, as in PyTorch.
  if ((is_narrow_float(from) || is_narrow_float(dtype)) && from != DType::f32 && dtype != DType::f32)
    return cast(cast(value, DType::f32), dtype);
  if (is_fp8(from)) return widen_fp8(value);
  if (is_fp8(dtype)) return round_to_fp8(value, dtype);
  if (from == DType::bf16 && !value.builder->for_gpu) return widen_bf16(value);
  if (dtype == DType::bf16 && !value.builder->for_gpu) return round_to_bf16(value);
  if (dtype == DType::boolean) return arithmetic(Prim::not_equal, value, value.like(0));
  if (is_float(from) && is_wide_unsigned(dtype))
    return dtype == DType::u64 ? truncate_to_u64(value) : cast(cast(value, DType::i64), dtype);
  if (is_float(from) && dtype < DType::i32)
    return cast(cast(value, dtype == DType::u8 ? DType::i64 : DType::i32), dtype);
  return lanewise(Op::cast, dtype, {value});
}

Value bitcast(Value value, DType dtype) { return lanewise(Op::bitcast, dtype, {value}); }

Value call_libm(std::string name, const std::vector<Value>& operands) {
  const ValueType type = std::ranges::max(operands, {}, &Value::lanes).type();
  std::vector<int> ids;
  for (Value operand : operands) ids.push_back(splat(operand, type.lanes).id);
  return operands[0].builder->emit({.op = Op::libm, .type = type, .operands = ids, .name = std::move(name)});
}

Value splat(Value value, int lanes) {
  if (value.lanes() == lanes) return value;
  require(value.lanes() == 1, "a kernel mixes vectors of {} and {} lanes", value.lanes(), lanes);
  return value.builder->emit({.op = Op::splat, .type = {value.dtype(), lanes}, .operands = {value.id}});
}

Value shuffle(Value a, Value b, std::vector<int> picks) {
  const ValueType type{a.dtype(), static_cast<int>(picks.size())};
  return a.builder->emit({.op = Op::shuffle, .type = type, .operands = {a.id, b.id}, .picks = std::move(picks)});
}

Value lookup(Value table, Value lanes) { return lanewise(Op::lookup, table.dtype(), {table, lanes}); }

Value lookup_bytes(Value table, Value words) { return lanewise(Op::lookup_bytes, DType::i32, {table, words}); }

Value half_of(Value vector, int which) {
  if (vector.lanes() == 2) return extract(vector, vector.builder->integer(which));
  std::vector<int> picks(vector.lanes() / 2);
  std::iota(picks.begin(), picks.end(), which * vector.lanes() / 2);
  return shuffle(vector, vector, std::move(picks));
}

Value extract(Value vector, Value lane) {
  if (vector.lanes() == 1) return vector;
  return vector.builder->emit({.op = Op::extract, .type = {vector.dtype()}, .operands = {vector.id, lane.id}});
}

Value extract(Value vector, int lane) { return extract(vector, vector.builder->integer(lane)); }

Value vector_of(const std::vector<Value>& scalars) {
  if (scalars.size() == 1) return scalars[0];
  std::vector<int> picks(scalars.size());
  std::iota(picks.begin(), picks.end(), 0);
  const ValueType type{scalars[0].dtype(), static_cast<int>(scalars.size())};
  return scalars[0].builder->emit({.op = Op::shuffle, .type = type, .operands = ids_of(scalars), .picks = picks});
}

Value any(Value mask) {
  if (mask.lanes() == 1) return mask;
  return mask.builder->emit({.op = Op::any, .type = {DType::boolean}, .operands = {mask.id}});
}

Value sum_of_lanes(Value vector) {
  return vector.lanes() == 1 ? vector : sum_of_lanes(half_of(vector, 0) + half_of(vector, 1));
}

Value advance(Value pointer, Value bytes) {
  return pointer.builder->emit({.op = Op::advance, .type = pointer_type, .operands = {pointer.id, bytes.id}});
}

Value advance(Value pointer, int64_t bytes) {
  return bytes == 0 ? pointer : advance(pointer, pointer.builder->integer(bytes));
}

Value load(Value pointer, ValueType type, const Mask& mask, bool never_changes, int alignment) {
  const ValueType stored{stored_as(type.dtype), type.lanes, type.is_pointer};
  return cast(access_memory(Op::load, stored, {pointer}, mask, never_changes, alignment), type.dtype);
}

void store(Value pointer, Value value, const Mask& mask, int alignment) {
  value = cast(value, stored_as(value.dtype()));
  access_memory(Op::store, value.type(), {pointer, value}, mask, false, alignment);
}

Value gather(Value pointer, Value offsets, DType dtype, const Mask& mask) {
  return cast(access_memory(Op::gather, {stored_as(dtype), offsets.lanes()}, {pointer, offsets}, mask), dtype);
}

void scatter(Value pointer, Value offsets, Value value, const Mask& mask) {
  value = splat(cast(value, stored_as(value.dtype())), offsets.lanes());
  access_memory(Op::scatter, value.type(), {pointer, offsets, value}, mask);
}

void prefetch(Value pointer, int cache_level) {
  pointer.builder->emit({.op = Op::prefetch, .operands = {pointer.id}, .integer = cache_level});
}

}  // namespace fusee::kernel
