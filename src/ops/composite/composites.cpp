#include "ops/composite/composites.h"

#include "core/fork_safety.h"
#include "dispatch/functionalize.h"
#include "ops/complex/complex_key.h"
#include "ops/operators.h"

namespace fusee {
namespace {

/// A name without an overload stands for all of them, and keeps theirs unless the other name has one.
// clang-format off
constexpr std::pair<std::string_view, std::string_view> other_names[] = {
    {"__and__", "bitwise_and"}, {"__or__", "bitwise_or"}, {"__xor__", "bitwise_xor"}, {"absolute", "abs"},
    {"adjoint", "mH"}, {"arccos", "acos"}, {"arccosh", "acosh"}, {"arcsin", "asin"}, {"arcsinh", "asinh"},
    {"arctan", "atan"}, {"arctan2", "atan2"}, {"arctanh", "atanh"}, {"broadcast_to", "expand"},
    {"chain_matmul", "linalg_multi_dot"}, {"clip", "clamp"}, {"concat", "cat"}, {"concatenate", "cat"},
    {"data", "alias"}, {"det", "linalg_det"}, {"divide", "div"}, {"fix", "trunc"},
    {"floor_divide.Tensor", "floor_divide"}, {"ger", "outer"}, {"greater", "gt"}, {"greater_equal", "ge"},
    {"inverse", "linalg_inv"}, {"ldexp", "ldexp.Tensor"}, {"less", "lt"}, {"less_equal", "le"},
    {"linalg_matmul", "matmul"}, {"matrix_exp", "linalg_matrix_exp"}, {"matrix_power", "linalg_matrix_power"},
    {"max.other", "maximum"}, {"min.other", "minimum"}, {"moveaxis", "movedim"}, {"multiply", "mul"},
    {"native_channel_shuffle", "channel_shuffle"}, {"negative", "neg"}, {"not_equal", "ne"},
    {"orgqr", "linalg_householder_product"}, {"pdist", "_pdist_forward"}, {"positive", "alias"},
    {"row_stack", "vstack"}, {"slogdet", "linalg_slogdet"}, {"special_digamma", "digamma"}, {"special_erf", "erf"},
    {"special_erfc", "erfc"}, {"special_erfinv", "erfinv"}, {"special_exp2", "exp2"}, {"special_expit", "sigmoid"},
    {"special_expm1", "expm1"}, {"special_gammainc", "igamma"}, {"special_gammaincc", "igammac"},
    {"special_gammaln", "lgamma"}, {"special_i0", "i0"}, {"special_log1p", "log1p"},
    {"special_log_softmax", "log_softmax.int"}, {"special_logit", "logit"}, {"special_logsumexp", "logsumexp"},
    {"special_multigammaln", "mvlgamma"}, {"special_polygamma", "polygamma"}, {"special_psi", "digamma"},
    {"special_sinc", "sinc"}, {"special_softmax", "softmax.int"}, {"special_xlogy", "xlogy.Tensor"},
    {"split.sizes", "split_with_sizes"}, {"subtract", "sub"}, {"swapaxes", "transpose.int"},
    {"swapdims", "transpose.int"}, {"transpose", "transpose.int"}, {"trapz", "trapezoid"}, {"true_divide", "div"},
    {"unsafe_chunk", "chunk"}, {"unsafe_split", "split"}, {"unsafe_split_with_sizes", "split_with_sizes"}};
// clang-format on

const Operator* find_exactly(std::string_view name) {
  const Operator* op = composites().find(name);
  return op != nullptr ? op : operators().find(name);
}

}  // namespace

const Registry& composites() {
  const DelayFork delay;
  static const Registry* const registry = [] {
    auto* ops = new Registry;
    ops->fallback(Key::functionalize, functionalize);
    ops->fallback(Key::complex, lower_complex);
    for (const auto define :
         {define_shape_composites, define_layer_composites, define_image_composites, define_math_composites,
          define_product_composites, define_loss_composites, define_linalg_composites, define_sampled_composites,
          define_torchao_composites, define_fourier_composites})
      define(*ops);
    define_complex_composites(*ops);
    return ops;
  }();
  return *registry;
}

const Operator* find_exported_operator(std::string_view name) {
  constexpr std::string_view space = "aten::";
  for (const std::string_view library : {"quantized_decomposed::", "torchvision::", "transformers::"})
    if (name.starts_with(library)) return operators().find(name);
  if (!name.starts_with(space)) return composites().find(name);
  if (const Operator* op = find_exactly(name)) return op;
  const std::string_view whole = name.substr(space.size());
  const std::string_view base = whole.substr(0, whole.find('.'));
  if (whole.ends_with("out")) return nullptr;
  for (const auto& [from, to] : other_names) {
    if (from != whole && from != base) continue;
    const bool keeps_overload = from != whole && to.find('.') == std::string_view::npos;
    return find_exactly(fmt::format("{}{}{}", space, to, keeps_overload ? whole.substr(base.size()) : ""));
  }
  return nullptr;
}

Value call_aten(std::string_view name, Stack arguments) {
  const Operator* op = find_exactly(fmt::format("aten::{}", name));
  require<Unsupported>(op != nullptr, "there is no operator aten::{}", name);
  Keywords keywords;
  for (size_t i = 0; i < arguments.size(); ++i)
    keywords.emplace_back(op->schema().arguments.at(i).name, std::move(arguments[i]));
  return op->call_boxed({}, std::move(keywords));
}

}  // namespace fusee
