#include "dispatch/device_kernels.h"

#include <algorithm>

#include "core/join.h"
#include "core/linked_kernel.h"
#include "dispatch/trace.h"

namespace fusee {
namespace {

bool has_type(const Tensor& tensor, const Type& type) {
  return tensor.dtype() == type.dtype && tensor.sizes() == type.sizes;
}

void copy_elements(const Operator& op, const Tensors& values, const Tensors& destinations) {
  if (!std::ranges::equal(values, destinations, has_type, {}, &Tensor::type)) {
    const auto spell = [](const Tensor& tensor) { return tensor.type.str(); };
    fail("the kernel of {} gave ({}), but its shape rule or its written arguments ask for ({})", op.schema().name,
         join(values, spell), join(destinations, spell));
  }
  for (size_t i = 0; i < values.size(); ++i)
    if (values[i].address() != destinations[i].address())
      std::copy_n(values[i].address(), values[i].numel().constant() * byte_size(values[i].dtype()),
                  destinations[i].address());
}

/// The types of what the operator writes, and then of its other results.
std::vector<Type> value_types(const Operator& op, Stack arguments) {
  const Schema& schema = op.schema();
  Tensors values = schema.written(arguments);
  if (!schema.returns_written && !schema.results.empty()) {
    for (Value& argument : arguments)
      for_each_tensor(argument, [](Tensor& tensor) {
        tensor = {.type = tensor.type, .keys = {Key::meta}, .is_wrapped_number = tensor.is_wrapped_number};
      });
    const KeyScope only_types({.included = {Key::meta}, .excluded = {Key::python, Key::functionalize, Key::trace}});
    values = tensors_in(op.redispatch({Key::meta}, arguments));
  }
  std::vector<Type> types(values.size());
  std::ranges::transform(values, types.begin(), &Tensor::type);
  return types;
}

Stack inputs_of(const Operator& op, const Stack& arguments) {
  return {arguments.begin(), arguments.begin() + std::ssize(op.schema().arguments)};
}

/// Fills `values`: the tensors that the operator writes, which are among its arguments, and then its other results.
void run_into(const Choice& choice, const Operator& op, KeySet keys, Stack& arguments, const Tensors& values) {
  const Operator& owner = choice.op != nullptr ? *choice.op : op;
  const Kernel& kernel = choice.registration->kernel;
  if (&owner == &op) {
    const Tensors fresh(values.begin() + std::ssize(op.schema().written(arguments)), values.end());
    const Value results = kernel(op, keys, arguments);
    if (!op.schema().returns_written) copy_elements(op, tensors_in(results), fresh);
  } else if (owner.schema().out_count() > 0) {
    Stack with_outs = arguments;
    with_outs.insert(with_outs.end(), values.begin(), values.end());
    kernel(owner, keys, with_outs);
  } else {
    Stack inputs = inputs_of(owner, arguments);
    copy_elements(op, tensors_in(kernel(owner, keys, inputs)), values);
  }
}

/// Eager would resize an `out` of another shape. A kernel cannot, and would write past its end.
void check_outs(const Operator& op, const Stack& arguments) {
  const Schema& schema = op.schema();
  if (schema.out_count() == 0) return;
  const Choice rule = op.choose(Key::meta);
  if (!rule.registration || rule.op == nullptr || rule.op == &op) return;
  const std::vector<Type> types = value_types(*rule.op, inputs_of(*rule.op, arguments));
  const auto fits = [](const Tensor& out, const Type& type) {
    return out.dtype() == type.dtype && std::ranges::equal(out.sizes(), type.sizes, assume_equal);
  };
  require(std::ranges::equal(schema.written(arguments), types, fits), "the out arguments of {} must be ({})",
          schema.name, join(types, &Type::str));
}

void for_each_integer(Value& value, FunctionRef<void(Sym&)> visit) {
  if (auto* integer = std::get_if<Sym>(&value.held)) visit(*integer);
  if (auto* items = std::get_if<Value::List>(&value.held))
    for (Value& item : *items) for_each_integer(item, visit);
}

Tensor lent_tensor(const LinkedKernel::Buffer& buffer) {
  return {.type = {buffer.dtype, Shape(buffer.sizes.begin(), buffer.sizes.end())},
          .keys = {Key::cpu},
          .lent = static_cast<std::byte*>(buffer.data)};
}

/// `blanks` are the traced arguments, whose tensors and integers each call fills in.
LinkedKernel link(const Choice& choice, const Operator& op, KeySet keys, Stack blanks) {
  return {[choice, &op, keys, blanks = std::move(blanks)](LinkedKernel::Buffers operands, LinkedKernel::Buffers results,
                                                          std::span<const int64_t> integers) {
    Tensors values(results.size());
    std::ranges::transform(results, values.begin(), lent_tensor);
    Stack arguments = blanks;
    auto operand = operands.begin();
    auto integer = integers.begin();
    auto value = values.begin();
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Argument& argument = op.schema().arguments[i];
      const bool is_out = i >= arguments.size() - op.schema().out_count();
      for_each_integer(arguments[i], [&](Sym& blank) { blank = *integer++; });
      for_each_tensor(arguments[i], [&](Tensor& blank) {
        if (!is_out) blank = lent_tensor(*operand++);
        // A program's operands never change, so the kernel writes to a copy.
        if (!is_out && argument.is_written) copy_elements(op, {blank}, {*value});
        if (argument.is_written) blank = *value++;
      });
    }
    run_into(choice, op, keys, arguments, values);
  }};
}

}  // namespace

Value run_device_kernel(const Choice& choice, const Operator& op, KeySet keys, Stack& arguments) {
  const Schema& schema = op.schema();
  check_outs(op, arguments);
  if (!schema.returns_written && (choice.op == &op || choice.op == nullptr))
    return choice.registration->kernel(op, keys, arguments);
  Tensors values = schema.written(arguments);
  if (schema.aliasing != Schema::Aliasing::write)
    for (const Type& type : value_types(op, arguments)) values.push_back(empty_tensor(type));
  run_into(choice, op, keys, arguments, values);
  return schema.packed(std::move(values));
}

Value trace_device_kernel(const Choice& choice, const Operator& op, KeySet keys, Stack& arguments) {
  const Schema& schema = op.schema();
  require<Unsupported>(choice.key != Key::cuda, "a program cannot call the C++ kernel of {} on CUDA", schema.name);
  require<Unsupported>(schema.aliasing != Schema::Aliasing::view, "{} gives a view, which a device's kernel cannot",
                       schema.name);
  check_outs(op, arguments);
  const std::vector<Type> types = value_types(op, arguments);
  std::vector<Node*> operands;
  Shape integers;
  Stack blanks = arguments;
  for (size_t i = 0; i < blanks.size(); ++i) {
    for_each_integer(blanks[i], [&](Sym& integer) { integers.push_back(std::exchange(integer, 0)); });
    for_each_tensor(blanks[i], [&](Tensor& tensor) {
      if (i < blanks.size() - schema.out_count()) operands.push_back(node_of(tensor));
      tensor = {};
    });
  }
  const LinkedKernel kernel = link(choice, op, keys.below(Key::meta), std::move(blanks));
  Tensors values;
  for (Node* result : trace_linked_kernel(kernel, schema.name, std::move(operands), integers, types))
    values.push_back(traced_tensor(result));
  return schema.aliasing == Schema::Aliasing::write ? Value(values) : schema.packed(std::move(values));
}

Value write_on_host(const Operator& op, Stack& arguments, Value values) {
  const Schema& schema = op.schema();
  const Tensors written = schema.written(arguments);
  Tensors given = tensors_in(std::move(values));
  const auto rest = given.begin() + std::min(std::ssize(written), std::ssize(given));
  copy_elements(op, {given.begin(), rest}, written);
  return schema.packed(schema.returns_written ? written : Tensors(rest, given.end()));
}

std::vector<Node*> trace_linked_kernel(LinkedKernel kernel, const std::string& name, std::vector<Node*> operands,
                                       const Shape& integers, const std::vector<Type>& results) {
  Graph& graph = traced_graph();
  for (Node*& operand : operands)
    if (operand->op != Prim::input || operand->strides() != contiguous_strides(operand->sizes()))
      operand = graph.copy(operand);
  graph.linked_kernels.push_back(std::make_shared<const LinkedKernel>(std::move(kernel)));
  Node* call = graph.add(Prim::call_out, std::move(operands), {Sym(-std::ssize(graph.linked_kernels)), name, integers});
  std::vector<Node*> nodes;
  nodes.reserve(results.size());
  for (const Type& type : results)
    nodes.push_back(graph.add(Prim::result, {call}, {type.dtype, type.sizes, contiguous_strides(type.sizes)}));
  return nodes;
}

}  // namespace fusee
