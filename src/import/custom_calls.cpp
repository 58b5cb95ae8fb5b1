#include "import/custom_calls.h"

#include <algorithm>

#include "ops/arithmetic.h"

namespace fusee::pt2 {
namespace {

Tensor operand_for(const Value& value, const fusee::Argument* parameter) {
  require<Unsupported>(value.get_if<Tensor>() != nullptr || value.get_if<Sym>() != nullptr ||
                           value.get_if<double>() != nullptr || value.get_if<bool>() != nullptr,
                       "a custom kernel can only take tensors, ints, floats and bools");
  const auto operand = unbox<Operand>(value);
  require<Unsupported>(!is_complex(operand.dtype()), "a custom kernel takes complex numbers only by view_as_real");
  if (operand.tensor() != nullptr && !operand.tensor()->is_wrapped_number) return *operand.tensor();
  const bool is_real = parameter != nullptr && parameter->type.kind == ArgumentType::Kind::real;
  return full({is_real ? DType::f64 : operand.dtype()}, operand);
}

}  // namespace

bool is_custom(std::string_view name) {
  constexpr std::string_view of_pytorch[] = {
      "aten", "prim", "prims", "quantized", "quantized_decomposed", "_c10d_functional"};
  const size_t end = name.find("::");
  return end != std::string_view::npos && std::ranges::count(of_pytorch, name.substr(0, end)) == 0;
}

Tensors call_custom(const Node& node, Scope& scope, Recording& recording, CustomOperators& custom) {
  Stack arguments;
  Keywords keywords;
  for (const auto& [keyword, argument] : node.inputs) {
    if (keyword.empty()) arguments.push_back(scope.value(argument, false));
    if (!keyword.empty()) keywords.emplace_back(keyword, scope.value(argument, false));
  }
  const auto schema = std::ranges::find(custom.schemas, node.target, &Schema::name);
  const bool is_known = schema != custom.schemas.end();
  require<Unsupported>(is_known || keywords.empty(), "it is called with keywords, so give its schema with --schema");
  require<Unsupported>(!is_known || schema->aliasing == Schema::Aliasing::none,
                       "a custom kernel can neither write nor view its arguments");
  if (is_known) arguments = schema->bind(std::move(arguments), std::move(keywords));
  require<Unsupported>(arguments.size() <= most_custom_arguments, "it has more than {} arguments",
                       most_custom_arguments);

  std::vector<StridedTensor> operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Tensor operand = operand_for(arguments[i], is_known ? &schema->arguments[i] : nullptr);
    operands.push_back({operand, contiguous_strides(operand.sizes())});
  }
  std::vector<StridedType> results;
  for (const Argument* name : leaves_of(node.outputs)) {
    require<Unsupported>(name->kind == Argument::Kind::tensor, "a custom kernel can only give tensors");
    const Type type = scope.declared_type(*name);
    require<Unsupported>(!is_complex(type.dtype), "a custom kernel gives complex numbers only by view_as_complex");
    results.push_back({type, contiguous_strides(type.sizes)});
  }
  require<Unsupported>(!results.empty(), "a custom kernel must give tensors, and not write its arguments");
  const auto id = std::ranges::find(custom.names, node.target) - custom.names.begin();
  if (id == std::ssize(custom.names)) custom.names.push_back(node.target);
  return recording.call_out(static_cast<int>(id), node.target, operands, {}, results);
}

}  // namespace fusee::pt2
