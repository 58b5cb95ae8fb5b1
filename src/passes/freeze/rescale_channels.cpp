#include "passes/freeze/rescale_channels.h"

#include <algorithm>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "graph/windows.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"
#include "passes/freeze/constant_table.h"
#include "passes/freeze/layers.h"

namespace fusee {
namespace {

using Factors = std::vector<float>;

Tensor as_constant(const Factors& factors) { return constant_table({DType::f32, {std::ssize(factors)}}, factors); }

Tensor inverses_of(Factors factors) {
  for (float& factor : factors) factor = 1 / factor;
  return as_constant(factors);
}

/// Padding stays outside, since a kernel adds it for nothing.
Node* divided(Node* activations, int channel_dim, const Factors& factors) {
  if (channel_dim == 1 && pads_image(*activations)) {
    Node* image = divided(activations->operands[1], channel_dim, factors);
    Graph& graph = traced_graph();
    return graph.add(activations->op, {graph.full({DType::f32, activations->sizes()}, 0), image},
                     activations->attributes);
  }
  const Tensor inverses = placed_at(inverses_of(factors), channel_dim, activations->rank());
  return (cast(traced_tensor(activations), DType::f32) * inverses).node;
}

/// They keep the sizes of `layer.weights`.
Tensor multiplied_weights(const Layer& layer, const Factors& factors) {
  const Tensor weights = cast(traced_tensor(layer.weights), DType::f32);
  return weights * placed_at(as_constant(factors), layer.weights_channel_dim(), weights.rank());
}

Node* rescaled_product(const Layer& layer, const Factors& factors) {
  Tensor weights = multiplied_weights(layer, factors);
  if (layer.is_transposed) weights = transpose(weights, 0, 1);
  weights = broadcast_to(weights, layer.product->operands[1]->sizes());
  return traced_graph().add(layer.product->op,
                            {divided(layer.activations(), layer.channel_dim(), factors), weights.node},
                            layer.product->attributes);
}

/// An embedding that is tied to a layer goes on reading that layer's weights, so that they are stored once.
Node* rescaled_lookup(const Node& lookup, const Layer& layer, const Factors& factors) {
  const Tensor rows = traced_tensor(traced_graph().replay(lookup, multiplied_weights(layer, factors).node));
  return cast(rows * gather(inverses_of(factors), {traced_tensor(lookup.operands[2])}), lookup.type.dtype).node;
}

}  // namespace

int rescale_channels(Graph& graph, const Freezing& freezing) {
  const FrozenInputs frozen(graph, freezing.inputs);
  std::unordered_map<const Node*, Layer> by_product;
  std::unordered_map<const Node*, Layer> by_table;
  for (const auto& node : graph.nodes) {
    const std::optional<Layer> layer = as_layer(*node, frozen);
    if (!layer || !freezing.calibrated.contains(layer->source)) continue;
    const CalibratedWeight& calibrated = freezing.calibrated.at(layer->source);
    if (calibrated.stays_exact || std::ssize(calibrated.factors) != layer->channels()) continue;
    by_product[node.get()] = *layer;
    if (layer->is_transposed) by_table[layer->weights] = *layer;
  }
  const auto factors_of = [&](const Layer& layer) -> const Factors& {
    return freezing.calibrated.at(layer.source).factors;
  };
  const TraceScope trace(graph);
  return rewrite(graph, [&](Node& node) -> Node* {
    if (const auto found = by_product.find(&node); found != by_product.end())
      return rescaled_product(found->second, factors_of(found->second));
    const auto tied = node.op == Prim::gather ? by_table.find(node.operands[0]) : by_table.end();
    if (tied == by_table.end() || frozen.determines(&node)) return nullptr;
    return rescaled_lookup(node, tied->second, factors_of(tied->second));
  });
}

}  // namespace fusee
