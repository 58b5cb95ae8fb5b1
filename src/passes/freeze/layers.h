// Linear layers and convolutions as they are before lowering, seen by their input channels.
#pragma once

#include <optional>

#include "passes/freeze/frozen_inputs.h"

namespace fusee {

/// A `matmul` or a `convolution` without groups, of activations with frozen weights.
struct Layer {
  Node* product = nullptr;
  /// Before they are widened, transposed, or repeated for a batch.
  Node* weights = nullptr;
  /// Whether a matmul's weights are [outputs, channels], as those of `nn.Linear` are.
  bool is_transposed = false;
  /// The largest input that the weights follow from, which identifies the layer in any of a model's graphs.
  size_t source = 0;

  Node* activations() const { return product->operands[0]; }
  bool is_convolution() const { return product->op == Prim::convolution; }
  /// Among the dimensions of the activations.
  int channel_dim() const { return is_convolution() ? 1 : activations()->rank() - 1; }
  /// Among those of the weights.
  int weights_channel_dim() const { return is_convolution() || is_transposed ? 1 : 0; }
  int64_t channels() const { return weights->sizes()[weights_channel_dim()].constant(); }
};

std::optional<Layer> as_layer(Node& node, const FrozenInputs& frozen);

/// A view of the layer's weights as [outputs, channels, taps], in f32.
Tensor weights_by_channel(const Layer& layer);

}  // namespace fusee
