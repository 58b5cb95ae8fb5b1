#include "ops/primitives.h"

#include <algorithm>

#include "core/fork_safety.h"
#include "dispatch/trace.h"
#include "ops/operators.h"

namespace fusee {
namespace {

constexpr std::string_view prefix = "prim::";

Attribute attribute_of(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag;
  if (const auto* integer = value.get_if<Sym>()) return *integer;
  if (const auto* real = value.get_if<double>()) return *real;
  if (const auto* text = value.get_if<std::string>()) return *text;
  if (const auto* dtype = value.get_if<DType>()) return *dtype;
  return unbox<Shape>(value);
}

Attributes attributes_of(const Stack& arguments) {
  Attributes attributes;
  for (const Value& value : std::span(arguments).subspan(1)) attributes.push_back(attribute_of(value));
  return attributes;
}

Tensor add_node(Prim op, Stack& arguments) {
  std::vector<Node*> operands;
  for_each_tensor(arguments[0], [&](const Tensor& operand) { operands.push_back(node_of(operand)); });
  return traced_tensor(traced_graph().add(op, std::move(operands), attributes_of(arguments)));
}

Tensor infer(Prim op, Stack& arguments) {
  std::vector<Type> operands;
  for_each_tensor(arguments[0], [&](const Tensor& operand) { operands.push_back(operand.type); });
  return meta_tensor(infer_type(op, operands, attributes_of(arguments)));
}

const Operator& operator_for(Prim op) {
  const DelayFork delay;
  static const auto table = [] {
    std::vector<const Operator*> found;
    for (const PrimitiveTraits& traits : primitives)
      found.push_back(&operators().at(fmt::format("{}{}", prefix, traits.name)));
    return found;
  }();
  return *table[static_cast<size_t>(op)];
}

}  // namespace

void define_primitives(Registry& ops) {
  for (const PrimitiveTraits& traits : primitives) {
    Operator& defined = ops.define(fmt::format("{}{}(Tensor[] operands{}{}) -> Tensor", prefix, traits.name,
                                               traits.attributes.empty() ? "" : ", ", traits.attributes));
    const Prim op = traits.op;
    ops.implement(defined, Key::trace,
                  [op](const Operator&, KeySet, Stack& arguments) { return Value(add_node(op, arguments)); });
    ops.implement(defined, Key::meta,
                  [op](const Operator&, KeySet, Stack& arguments) { return Value(infer(op, arguments)); });
  }
}

Tensor call_primitive(Prim op, std::vector<Tensor> operands, Attributes attributes) {
  Stack arguments;
  arguments.reserve(1 + attributes.size());
  arguments.emplace_back(
      Value::List(std::make_move_iterator(operands.begin()), std::make_move_iterator(operands.end())));
  for (Attribute& attribute : attributes)
    std::visit([&](auto& held) { arguments.emplace_back(std::move(held)); }, attribute);
  return std::get<Tensor>(operator_for(op).call_boxed(std::move(arguments)).held);
}

bool can_run_primitives() { return operator_for(Prim::add).choose(Key::cpu).op != nullptr; }

PrimitiveCall unbox_primitive_call(const Operator& op, const Stack& arguments) {
  const std::string_view name = op.schema().name;
  const auto* traits = name.starts_with(prefix)
                           ? std::ranges::find(primitives, name.substr(prefix.size()), &PrimitiveTraits::name)
                           : std::end(primitives);
  require<Unsupported>(traits != std::end(primitives), "{} is not a primitive, and has no kernel of its own", name);
  return {traits->op, unbox<Tensors>(arguments[0]), attributes_of(arguments)};
}

}  // namespace fusee
