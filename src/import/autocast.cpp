#include "import/autocast.h"

#include <algorithm>

#include "dispatch/functionalize.h"
#include "ops/arithmetic.h"

namespace fusee::pt2 {
namespace {

/// The operators that autocast may run in half precision, or that consist of those. Others, such as the norms, take
/// weights in f32 beside an operand in half precision as they are.
// clang-format off
constexpr std::string_view products[] = {
    "_convolution", "_trilinear", "addbmm", "addmm", "addmv", "addr", "baddbmm", "bilinear", "bmm", "chain_matmul",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution", "einsum",
    "gru", "gru_cell", "inner", "linalg_matmul", "linalg_matrix_power", "linalg_multi_dot", "linalg_vecdot", "linear",
    "lstm", "lstm_cell", "matmul", "matrix_power", "mm", "mv", "prelu", "rnn_relu", "rnn_relu_cell", "rnn_tanh",
    "rnn_tanh_cell", "scaled_dot_product_attention", "tensordot"};
// clang-format on

}  // namespace

void cast_as_autocast_did(const Node& node, const Scope& scope, const Schema& schema, Value& argument) {
  constexpr std::string_view space = "aten::";
  const std::vector<const Argument*> results = leaves_of(node.outputs);
  const auto names_dtype = [](const auto& input) { return input.second.constant.template get_if<DType>() != nullptr; };
  if (results.empty() || results[0]->kind != Argument::Kind::tensor || !node.target.starts_with(space) ||
      schema.aliasing != Schema::Aliasing::none || std::ranges::any_of(node.inputs, names_dtype))
    return;
  const std::string_view name = std::string_view(node.target).substr(space.size());
  const DType declared = scope.meta(*results[0]).dtype.value_or(DType::boolean);
  const DType dtype = declared == DType::c64 ? DType::f32 : declared;
  const bool is_product = std::ranges::count(products, name.substr(0, name.find('.'))) > 0;
  if (dtype != DType::f32 && !(is_half(dtype) && is_product)) return;
  for_each_tensor(argument, [&](Tensor& x) {
    if ((is_half(x.dtype()) || x.dtype() == DType::f32) && x.dtype() != dtype && !x.is_wrapped_number)
      x = in_new_storage(cast(present_value(x), dtype));
  });
}

}  // namespace fusee::pt2
