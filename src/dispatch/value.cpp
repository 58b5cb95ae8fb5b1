#include "dispatch/value.h"

namespace fusee {

DType Operand::dtype() const {
  if (const Tensor* held = tensor()) return held->dtype();
  if (std::holds_alternative<bool>(held_)) return DType::boolean;
  return std::holds_alternative<Sym>(held_) ? DType::i64 : DType::f64;
}

std::optional<Sym> Operand::integer() const {
  if (const auto* flag = std::get_if<bool>(&held_)) return Sym(*flag ? 1 : 0);
  if (const auto* value = std::get_if<Sym>(&held_)) return *value;
  return std::nullopt;
}

std::optional<double> Operand::constant() const {
  if (const auto* real = std::get_if<double>(&held_)) return *real;
  if (const auto value = integer(); value && value->is_constant()) return static_cast<double>(value->constant());
  return std::nullopt;
}

Value::Value() = default;
Value::Value(std::nullopt_t) {}
Value::Value(Tensor tensor) : held(std::move(tensor)) {}
Value::Value(bool flag) : held(flag) {}
Value::Value(Sym integer) : held(std::move(integer)) {}
Value::Value(double real) : held(real) {}
Value::Value(std::string text) : held(std::move(text)) {}
Value::Value(DType dtype) : held(dtype) {}
Value::Value(List items) : held(std::move(items)) {}
Value::Value(const Value&) = default;
Value::Value(Value&&) noexcept = default;
Value& Value::operator=(const Value&) = default;
Value& Value::operator=(Value&&) noexcept = default;
Value::~Value() = default;

void for_each_tensor(Value& value, FunctionRef<void(Tensor&)> visit) {
  if (auto* tensor = std::get_if<Tensor>(&value.held)) visit(*tensor);
  if (auto* items = std::get_if<Value::List>(&value.held))
    for (Value& item : *items) for_each_tensor(item, visit);
}

Tensors tensors_in(Value value) {
  Tensors tensors;
  for_each_tensor(value, [&](Tensor& tensor) { tensors.push_back(std::move(tensor)); });
  return tensors;
}

}  // namespace fusee
