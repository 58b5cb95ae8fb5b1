#include "compile/cpu/dispatch_key.h"

#include <algorithm>

#include "compile/compile.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "runtime/executable.h"

namespace fusee {
namespace {

Value compile_and_run(const Operator& op, KeySet, Stack& arguments) {
  const PrimitiveCall call = unbox_primitive_call(op, arguments);
  require<Unsupported>(traits_of(call.op).family < Family::storage && call.op != Prim::input,
                       "{} has a meaning only inside a graph", op.schema().name);
  Graph graph;
  std::vector<Node*> operands;
  std::vector<void*> inputs;
  for (const Tensor& operand : call.operands) {
    operands.push_back(graph.input(operand.type, contiguous_strides(operand.sizes())));
    inputs.push_back(operand.address());
  }
  Node* result = graph.add(call.op, std::move(operands), call.attributes);
  const Type type = result->type;
  require(std::ranges::all_of(type.sizes, &Sym::is_constant), "a host tensor cannot be a {}", type.str());
  graph.outputs = {graph.copy(result)};

  CompileOptions options;
  options.passes.enabled["fold_constants"] = false;  // It would call this kernel again.
  options.passes.runs_user_passes = false;
  const Executable executable(compile(std::move(graph), options));
  std::string bytes(product(type.sizes).constant() * byte_size(type.dtype), '\0');
  void* const outputs[] = {bytes.data()};
  executable.run({.inputs = inputs, .outputs = outputs});
  return host_tensor(type, std::move(bytes));
}

}  // namespace

void register_cpu_key() {
  [[maybe_unused]] static const bool registered = [] {
    // Not the key's fallback, which is left to users: theirs would else take over constant folding.
    for (const PrimitiveTraits& traits : primitives)
      operators().implement(operators().at(fmt::format("prim::{}", traits.name)), Key::cpu, compile_and_run);
    return true;
  }();
}

}  // namespace fusee
