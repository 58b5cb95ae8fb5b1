#include "import/sharing.h"

#include <algorithm>

#include "dispatch/control_flow.h"
#include "dispatch/functionalize.h"
#include "dispatch/possible_view.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/interpolation.h"
#include "ops/operators.h"
#include "ops/primitives.h"

namespace fusee::pt2 {
namespace {

bool is_dense(const Dims& dims, const Shape& sizes, const Shape& strides) {
  for (size_t i = 1; i < dims.size(); ++i)
    if (strides[dims[i - 1]] != strides[dims[i]] * sizes[dims[i]]) return false;
  return true;
}

bool asks_for_copy(const Node& node) {
  // It is the bool after `non_blocking`.
  int flags = 0;
  for (const auto& [keyword, argument] : node.inputs)
    if (const auto* flag = argument.constant.get_if<bool>())
      if (keyword == "copy" || (keyword.empty() && ++flags == 2)) return *flag;
  return false;
}

bool conversion_copies(const Node& node, Scope& scope) {
  const TensorMeta& from = scope.meta(node.inputs.at(0).second);
  const TensorMeta& to = scope.meta(node.outputs.at(0));
  if (from.dtype != to.dtype || from.is_on_cuda != to.is_on_cuda) return true;
  for (size_t dim = 0; dim < from.sizes.size(); ++dim)
    if (scope.example(from.sizes[dim]) > 1 && scope.example(from.strides[dim]) != scope.example(to.strides.at(dim)))
      return true;
  return node.target.starts_with("aten::to.") && asks_for_copy(node);
}

bool reshape_copies(const Node& node, Scope& scope) {
  const TensorMeta& from = scope.meta(node.inputs.at(0).second);
  const Shape sizes = scope.example(from.sizes);
  const Shape strides = scope.example(from.strides);
  if (product(sizes) == 0) return false;
  const auto needs_copy = [&](const ReshapeGroup& group) {
    return !is_dense(group.from, sizes, strides) || (node.target == "aten::ravel" && strides[group.from.back()] != 1);
  };
  return std::ranges::any_of(reshape_groups(sizes, scope.example(scope.meta(node.outputs.at(0)).sizes)), needs_copy);
}

}  // namespace

bool is_conversion(std::string_view name) {
  return name.starts_with("aten::to.") || name == "aten::type_as" || name == "aten::contiguous" ||
         name == "aten::requires_grad_";
}

bool is_reshape(std::string_view name) {
  return name == "aten::reshape" || name == "aten::reshape_as" || name == "aten::flatten.using_ints" ||
         name == "aten::ravel";
}

void SharingChoices::note_size(const Size& declared, const Sym& value) {
  constexpr std::string_view symbol = "Symbol('";
  if (declared.example || !declared.expression.starts_with(symbol)) return;
  const std::string rest = declared.expression.substr(symbol.size());
  from_data_[rest.substr(0, rest.find('\''))] = value;
}

Shape SharingChoices::evaluate(const std::vector<Size>& sizes) const {
  Shape values;
  for (const Size& size : sizes)
    values.push_back(evaluate_size(size, signature_, sizes_, [&](const std::string& name) {
      require<Unsupported>(from_data_.contains(name), "it writes to a tensor whose strides depend on data");
      return from_data_.at(name);
    }));
  return values;
}

Tensor SharingChoices::choose(const Node& node, Scope& scope, const Tensor& view) {
  const Tensor operand = scope.tensor(node.inputs.at(0).second);
  const TensorMeta& from = scope.meta(node.inputs.at(0).second);
  const TensorMeta& to = scope.meta(node.outputs.at(0));
  const bool reshapes = is_reshape(node.target);
  const bool goes_by_strides = reshapes || node.target == "aten::contiguous";
  const auto lacks_example = [](const Size& size) { return !size.example; };
  const bool is_up_to_data = goes_by_strides && (std::ranges::any_of(from.sizes, lacks_example) ||
                                                 std::ranges::any_of(from.strides, lacks_example));
  const bool copies = reshapes ? reshape_copies(node, scope) : conversion_copies(node, scope);
  Tensor result = view;
  if (copies || is_up_to_data)
    result = in_new_storage(reshapes ? view : cast(present_value(view), scope.declared_dtype(node.outputs.at(0))));
  if (!operand.alias || !result.alias || operand.dtype() != result.dtype()) return result;
  if (goes_by_strides) rely_on_strides(operand);
  if (!is_up_to_data) {
    choices_.push_back({operand, result, operand.alias->storage->writes + result.alias->storage->writes});
    return result;
  }
  note_possible_view(operand, result, [&, reshapes, copies, sizes = operand.sizes(), new_sizes = result.sizes()] {
    const Shape strides = evaluate(from.strides);
    if (!reshapes) return answers_for_layout(sizes, strides, evaluate(to.strides));
    if (node.target == "aten::ravel") return answers_for_layout(sizes, strides, contiguous_strides(sizes));
    StrideAnswers answers = answers_for_reshape(sizes, strides, new_sizes);
    if (!copies) answers.has_traced_strides = 0;
    return answers;
  });
  return result;
}

void SharingChoices::guard() const {
  for (const auto& [operand, result, writes] : choices_) {
    if (operand.alias->storage->writes + result.alias->storage->writes == writes) continue;
    const bool is_copy = operand.alias->storage != result.alias->storage;
    for (const Sym& size : operand.sizes())
      if (!depends_on_data(size) && (is_copy || size.hint() < 2)) is_at_most(2, size);
  }
}

const Operator* operator_for(const Node& node, Scope& scope) {
  const std::string form = channels_last_form(node.target);
  if (form.empty()) return find_exported_operator(node.target);
  const TensorMeta& x = scope.meta(node.inputs.at(0).second);
  const Shape sizes = scope.example(x.sizes);
  const Shape strides = scope.example(x.strides);
  // From the outermost: the batch, the image's dimensions, and the channels.
  Dims dims = all_dims(static_cast<int>(sizes.size()));
  if (dims.size() > 1) std::rotate(dims.begin() + 1, dims.begin() + 2, dims.end());
  std::erase_if(dims, [&](int dim) { return sizes[dim] == 1; });
  const bool is_channels_last = !dims.empty() && strides.at(dims.back()) == 1 && is_dense(dims, sizes, strides);
  return is_channels_last ? operators().find(form) : find_exported_operator(node.target);
}

}  // namespace fusee::pt2
