// The one operator that `nn.TransformerEncoderLayer` calls in inference, in terms of the operators of its layers.

#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return operators().at("aten::addmm").call(bias, x, transpose(weight, 0, 1));
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return operators().at("aten::native_layer_norm").call<Tensors>(x, Shape{x.size(-1)}, weight, bias, eps)[0];
}

/// CUDA leaves this to cuBLASLt, whose GELU is the approximation by tanh.
Tensor activated(const Tensor& x, bool uses_gelu) {
  if (!uses_gelu) return operators().at("aten::relu").call(x);
  return widened(x, [](const Tensor& v) { return call_primitive(Prim::gelu, {v}, {follows_cuda()}); });
}

Tensor add(const Tensor& a, const Tensor& b) { return operators().at("aten::add.Tensor").call(a, b); }

/// `projected` is [batch, tokens, 3, heads, head size]. Any value but zero in `hidden` hides a key.
Tensor self_attention(const Tensor& projected, const std::optional<Tensor>& hidden) {
  const Tensor by_head = permute(widen(projected), {2, 0, 3, 1, 4});
  Tensors operands;
  for (int part = 0; part < 3; ++part) operands.push_back(squeeze(slice(by_head, 0, part, 1), {0}));
  if (hidden)
    operands.push_back(
        broadcast_to(~cast(*hidden, DType::boolean), with_size(operands[0].sizes(), 3, projected.size(1))));
  const double scale = 1 / std::sqrt(static_cast<double>(specialize(projected.size(4))));
  return cast(transpose(call_primitive(Prim::attention, operands, {scale, false, false, -infinity}), 1, 2),
              projected.dtype());
}

Tensor encoder_layer(const Tensor& source, const Sym& width, const Sym& heads, const Tensor& qkv_weight,
                     const Tensor& qkv_bias, const Tensor& out_weight, const Tensor& out_bias, bool uses_gelu,
                     bool norm_first, double eps, const Tensor& norm_weight_1, const Tensor& norm_bias_1,
                     const Tensor& norm_weight_2, const Tensor& norm_bias_2, const Tensor& up_weight,
                     const Tensor& up_bias, const Tensor& down_weight, const Tensor& down_bias,
                     std::optional<Tensor> mask, std::optional<int> mask_type) {
  if (source.numel() == 0) return source;
  const Sym& batch = source.size(0);
  const Sym& tokens = source.size(1);
  constexpr int padding_of_keys = 1;
  if (mask && mask->rank() == 2 && mask_type == padding_of_keys) mask = reshape(*mask, {batch, 1, 1, tokens});

  const auto attend = [&](const Tensor& x) {
    const Tensor projected = reshape(linear(x, qkv_weight, qkv_bias), {batch, tokens, 3, heads, width / heads});
    return linear(reshape(self_attention(projected, mask), x.sizes()), out_weight, out_bias);
  };
  const auto feed_forward = [&](const Tensor& x) {
    return linear(activated(linear(x, up_weight, up_bias), uses_gelu), down_weight, down_bias);
  };
  const auto residual = [&](const Tensor& x, FunctionRef<Tensor(const Tensor&)> block, const Tensor& weight,
                            const Tensor& bias) {
    return norm_first ? add(block(layer_norm(x, weight, bias, eps)), x)
                      : layer_norm(add(block(x), x), weight, bias, eps);
  };
  const Tensor attended = residual(reshape(source, {batch * tokens, width}), attend, norm_weight_1, norm_bias_1);
  return reshape(residual(attended, feed_forward, norm_weight_2, norm_bias_2), source.sizes());
}

}  // namespace

void define_transformer(Registry& ops) {
  ops.composite(
      "aten::_addmm_activation(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1, "
      "bool use_gelu=False) -> Tensor",
      [](const Tensor& addend, const Tensor& a, const Tensor& b, double beta, double alpha, bool uses_gelu) {
        const Value sum = operators().at("aten::addmm").call_boxed({addend, a, b}, {{"beta", beta}, {"alpha", alpha}});
        return activated(*sum.get_if<Tensor>(), uses_gelu);
      });
  ops.composite(
      "aten::_transformer_encoder_layer_fwd(Tensor src, int embed_dim, int num_heads, Tensor qkv_weight, "
      "Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, bool use_gelu, bool norm_first, float eps, "
      "Tensor norm_weight_1, Tensor norm_bias_1, Tensor norm_weight_2, Tensor norm_bias_2, Tensor ffn_weight_1, "
      "Tensor ffn_bias_1, Tensor ffn_weight_2, Tensor ffn_bias_2, Tensor? mask=None, int? mask_type=None) -> Tensor",
      encoder_layer);
}

}  // namespace fusee
