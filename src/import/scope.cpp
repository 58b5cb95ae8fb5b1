#include "import/scope.h"

#include <algorithm>

#include "dispatch/control_flow.h"

namespace fusee::pt2 {

using Kind = Argument::Kind;

std::vector<const Argument*> leaves_of(const std::vector<Argument>& arguments) {
  std::vector<const Argument*> leaves;
  for (const Argument& argument : arguments) {
    const auto own = argument.kind == Kind::list ? leaves_of(argument.items) : std::vector{&argument};
    leaves.insert(leaves.end(), own.begin(), own.end());
  }
  return leaves;
}

Scope::Scope(const Graph& graph, const Signature& signature, const Shape& sizes)
    : graph_(graph), signature_(signature), sizes_(sizes) {}

Shape Scope::evaluate(const std::vector<Size>& sizes) const {
  Shape values;
  for (const Size& size : sizes) values.push_back(evaluate(size));
  return values;
}

int64_t Scope::example(const Size& size) {
  if (size.expression.empty()) return *size.example;
  if (!examples_.contains(size.expression)) {
    Shape hints;
    for (const Sym& symbol : sizes_) hints.emplace_back(symbol.hint());
    const auto guess = [](const std::string&) { return Sym(Expectation().guess); };
    examples_.emplace(size.expression, evaluate_size(size, signature_, hints, guess).constant());
  }
  return examples_.at(size.expression);
}

Shape Scope::example(const std::vector<Size>& sizes) {
  Shape values;
  for (const Size& size : sizes) values.emplace_back(example(size));
  return values;
}

DType Scope::declared_dtype(const Argument& tensor) const {
  require<Unsupported>(meta(tensor).dtype.has_value(), "it gives a dtype or a layout that Fusee lacks");
  return *meta(tensor).dtype;
}

Type Scope::declared_type(const Argument& tensor) const {
  return {declared_dtype(tensor), evaluate(meta(tensor).sizes)};
}

Type Scope::likely_type(const Argument& tensor) {
  Type type{declared_dtype(tensor)};
  for (const Size& size : meta(tensor).sizes) type.sizes.push_back(size.example ? evaluate(size) : example(size));
  return type;
}

void Scope::bind(const Argument& name, Held value) {
  if (name.kind == Kind::tensor || name.kind == Kind::number) values_.insert_or_assign(name.name, std::move(value));
}

bool Scope::has(const Argument& argument) const {
  if (argument.kind == Kind::tensor || argument.kind == Kind::number) return values_.contains(argument.name);
  return std::ranges::all_of(argument.items, [&](const Argument& item) { return has(item); });
}

void Scope::check(const Argument& name, const Tensor& tensor) {
  require<Unsupported>(meta(name).dtype.has_value(), "'{}' has a dtype or a layout that Fusee lacks", name.name);
  const Type declared{*meta(name).dtype, example(meta(name).sizes)};
  Type own{tensor.dtype()};
  for (const Sym& size : tensor.sizes()) own.sizes.emplace_back(size.hint());
  // Fusee's numbers from data are its own, and have other examples than PyTorch's.
  for (int dim = 0; dim < std::min(own.rank(), declared.rank()); ++dim)
    if (!meta(name).sizes[dim].example || depends_on_data(tensor.size(dim))) own.sizes[dim] = declared.sizes[dim];
  // PyTorch declares too many dimensions for `unique` along the last one.
  if (own.rank() < declared.rank() && own.rank() > 0 && depends_on_data(tensor.size(-1))) own.sizes = declared.sizes;
  if (own != declared)
    fail<Unsupported>("its operand '{}' is {} in PyTorch, but {} in Fusee", name.name, declared.str(), own.str());
}

Held Scope::held(const Argument& argument) {
  if (argument.kind == Kind::constant) {
    if (const auto* integer = argument.constant.get_if<Sym>()) return Number(*integer);
    if (const auto* real = argument.constant.get_if<double>()) return Number(*real);
    if (const auto* flag = argument.constant.get_if<bool>()) return Number::truth(*flag ? 0 : -1);
  }
  require<Unsupported>(argument.kind == Kind::tensor || argument.kind == Kind::number,
                       "it takes something other than tensors and numbers");
  require<Unsupported>(has(argument), "its operand '{}' is a result that only gradients need", argument.name);
  const Held& value = values_.at(argument.name);
  if (const auto* tensor = std::get_if<Tensor>(&value)) check(argument, *tensor);
  return value;
}

Helds Scope::operands_of(const Node& node, size_t first, size_t end) {
  Helds operands;
  for (size_t i = first; i < std::min(end, node.inputs.size()); ++i)
    for (const std::vector inputs{node.inputs[i].second}; const Argument* leaf : leaves_of(inputs))
      operands.push_back(held(*leaf));
  return operands;
}

Tensor Scope::tensor(const Argument& argument) {
  const Held value = held(argument);
  require<Unsupported>(std::holds_alternative<Tensor>(value), "it has a number where a tensor belongs");
  return std::get<Tensor>(value);
}

Number Scope::number(const Argument& argument) {
  const Held value = held(argument);
  return std::holds_alternative<Number>(value) ? std::get<Number>(value) : Number(std::get<Tensor>(value));
}

Value Scope::value(const Argument& argument, bool fixes) {
  switch (argument.kind) {
    case Kind::constant:
      return argument.constant;
    case Kind::tensor:
      return tensor(argument);
    case Kind::number:
      return value_of(number(argument), fixes);
    case Kind::list: {
      Value::List items;
      for (const Argument& item : argument.items) items.push_back(value(item, fixes));
      return items;
    }
    default:
      fail<Unsupported>("it has an argument of a kind that Fusee lacks ({})",
                        argument.kind == Kind::graph ? "a graph" : argument.name);
  }
}

}  // namespace fusee::pt2
