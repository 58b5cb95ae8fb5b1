#include "passes/freeze/layers.h"

#include "ops/arithmetic.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Node* before_widening(Node* node) {
  const bool widens =
      node->op == Prim::cast && node->type.dtype == DType::f32 && is_half(node->operands[0]->type.dtype);
  return widens ? node->operands[0] : node;
}

}  // namespace

std::optional<Layer> as_layer(Node& node, const FrozenInputs& frozen) {
  const bool is_product = node.op == Prim::matmul || (node.op == Prim::convolution && node.groups() == 1);
  if (!is_product || node.type.dtype != DType::f32 || frozen.determines(&node)) return std::nullopt;
  Layer layer{&node, before_widening(node.operands[1])};
  if (!layer.is_convolution()) layer.weights = const_cast<Node*>(repeated_value(layer.weights, 2));
  if (!frozen.holds(layer.weights)) return std::nullopt;
  layer.weights = before_widening(layer.weights);
  layer.is_transposed =
      !layer.is_convolution() && layer.weights->op == Prim::permute && layer.weights->dims() == Dims{1, 0};
  if (layer.is_transposed) layer.weights = before_widening(layer.weights->operands[0]);
  layer.source = frozen.largest_source_of(layer.weights);
  return layer;
}

Tensor weights_by_channel(const Layer& layer) {
  Tensor weights = cast(traced_tensor(layer.weights), DType::f32);
  if (layer.weights_channel_dim() == 0) weights = transpose(weights, 0, 1);
  const Sym taps = product(std::span(weights.sizes()).subspan(2));
  return reshape(weights, {weights.size(0), weights.size(1), taps});
}

}  // namespace fusee
