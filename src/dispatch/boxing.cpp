#include "dispatch/boxing.h"

#include <algorithm>
#include <climits>

#include "dispatch/trace.h"

namespace fusee {
namespace {

using Kind = ArgumentType::Kind;

bool is_plain(const ArgumentType& type, Kind kind) { return type.kind == kind && !type.is_optional && !type.is_list; }

template <class T>
const T& expect(const Value& value, std::string_view wanted) {
  if (const T* held = value.get_if<T>()) return *held;
  if (const auto* tensor = value.get_if<Tensor>(); tensor != nullptr && tensor->is_wrapped_number)
    fail<NeedsNumber>("an argument must be {} that is known while tracing", wanted);
  fail("an argument must be {}", wanted);
}

}  // namespace

// clang-format off
template <> bool Boxing<Ignored>::fits(const ArgumentType&) { return true; }
template <> bool Boxing<Tensor>::fits(const ArgumentType& type) { return is_plain(type, Kind::tensor); }
template <> bool Boxing<Operand>::fits(const ArgumentType& type) { return is_plain(type, Kind::tensor) || is_plain(type, Kind::scalar); }
template <> bool Boxing<Sym>::fits(const ArgumentType& type) { return is_plain(type, Kind::integer); }
template <> bool Boxing<int>::fits(const ArgumentType& type) { return is_plain(type, Kind::integer); }
template <> bool Boxing<int64_t>::fits(const ArgumentType& type) { return is_plain(type, Kind::integer); }
template <> bool Boxing<double>::fits(const ArgumentType& type) { return is_plain(type, Kind::real) || is_plain(type, Kind::scalar); }
template <> bool Boxing<bool>::fits(const ArgumentType& type) { return is_plain(type, Kind::flag); }
template <> bool Boxing<std::string>::fits(const ArgumentType& type) { return is_plain(type, Kind::text); }
template <> bool Boxing<DType>::fits(const ArgumentType& type) { return is_plain(type, Kind::dtype); }

template <> Ignored Boxing<Ignored>::unbox(const Value&) { return {}; }
template <> Tensor Boxing<Tensor>::unbox(const Value& value) { return expect<Tensor>(value, "a tensor"); }
template <> Sym Boxing<Sym>::unbox(const Value& value) { return expect<Sym>(value, "an integer"); }
template <> int64_t Boxing<int64_t>::unbox(const Value& value) { return specialize(expect<Sym>(value, "an integer")); }
template <> bool Boxing<bool>::unbox(const Value& value) { return expect<bool>(value, "a bool"); }
template <> std::string Boxing<std::string>::unbox(const Value& value) { return expect<std::string>(value, "a string"); }
template <> DType Boxing<DType>::unbox(const Value& value) { return expect<DType>(value, "a dtype"); }
// clang-format on

template <>
int Boxing<int>::unbox(const Value& value) {
  const int64_t wide = Boxing<int64_t>::unbox(value);
  require<Unsupported>(wide >= INT_MIN && wide <= INT_MAX, "the argument {} is too large", wide);
  return static_cast<int>(wide);
}

template <>
double Boxing<double>::unbox(const Value& value) {
  if (const auto* integer = value.get_if<Sym>()) return static_cast<double>(specialize(*integer));
  if (const auto* flag = value.get_if<bool>()) return *flag ? 1 : 0;
  return expect<double>(value, "a number");
}

template <>
Operand Boxing<Operand>::unbox(const Value& value) {
  if (const auto* tensor = value.get_if<Tensor>()) return *tensor;
  if (const auto* integer = value.get_if<Sym>()) return *integer;
  if (const auto* flag = value.get_if<bool>()) return *flag;
  return expect<double>(value, "a tensor or a number");
}

const Value::List& unbox_list(const Value& value) { return expect<Value::List>(value, "a list"); }

}  // namespace fusee
