// Recurrent layers and their cells. A layer is one product for all of its inputs, and then a loop over the time steps.

#include <tuple>

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;

/// Gives the next state from the input's and the state's shares of the gates. A state's first tensor is the output.
using Cell = Tensors (*)(const Tensor& from_input, const Tensor& from_state, const Tensors& state);

Tensor gate(const Tensor& gates, int which, const Tensors& state) {
  const Sym& width = state.back().size(1);
  return slice(gates, 1, width * which, width);
}

Tensors lstm_cell(const Tensor& from_input, const Tensor& from_state, const Tensors& state) {
  const auto sum = [&](int which) { return gate(from_input, which, state) + gate(from_state, which, state); };
  const Tensor memory = sigmoid(sum(1)) * state[1] + sigmoid(sum(0)) * tanh(sum(2));
  return {sigmoid(sum(3)) * tanh(memory), memory};
}

Tensors gru_cell(const Tensor& from_input, const Tensor& from_state, const Tensors& state) {
  const auto share = [&](int which) {
    return sigmoid(gate(from_input, which, state) + gate(from_state, which, state));
  };
  const Tensor fresh = tanh(gate(from_input, 2, state) + share(0) * gate(from_state, 2, state));
  return {fresh + share(1) * (state[0] - fresh)};
}

Tensors tanh_cell(const Tensor& from_input, const Tensor& from_state, const Tensors&) {
  return {tanh(from_input + from_state)};
}

Tensors relu_cell(const Tensor& from_input, const Tensor& from_state, const Tensors&) {
  return {maximum(from_input + from_state, 0)};
}

Tensor biased(const Tensor& x, const MaybeTensor& bias) { return bias ? widen(x) + widen(*bias) : widen(x); }

Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  return biased(operators().at("aten::mm").call(widen(x), transpose(widen(weight), 0, 1)), bias);
}

struct Layer {
  Tensor input_weight;
  Tensor state_weight;
  MaybeTensor input_bias;
  MaybeTensor state_bias;
  MaybeTensor projection;
};

/// Runs over `x`, which is [time, batch, features], and leaves the last state in `state`. Gives each step's output.
Tensor run_layer(Cell cell, const Layer& layer, const Tensor& x, Tensors& state, bool backwards) {
  const Sym& steps = x.size(0);
  const Sym& batch = x.size(1);
  require<Unsupported>(assume_at_most(1, steps), "a recurrent layer needs at least one step");
  const Tensor from_inputs = linear(reshape(x, {batch * steps, x.size(2)}), layer.input_weight, layer.input_bias);
  const auto step = [&](const Tensors& before, const Tensors& from_input) {
    Tensors after = cell(from_input[0], linear(before[0], layer.state_weight, layer.state_bias), before);
    if (layer.projection) after[0] = linear(after[0], *layer.projection, std::nullopt);
    return ScanResults{after, {after[0]}};
  };
  if (steps == 1) return unsqueeze((state = step(state, {from_inputs}).carried)[0], 0);
  const ScanResults results =
      scan(steps, state, {reshape(from_inputs, {steps, batch, from_inputs.size(1)})}, backwards, step);
  state = results.carried;
  return results.outputs[0];
}

/// The outputs of the last layer, and then each part of the state, stacked by layer and direction.
template <Cell cell>
Tensors run_stack(const Tensor& input, const Tensors& initial, const Tensors& parameters, bool has_biases, int layers,
                  double dropout, bool trains, bool is_bidirectional, bool batch_first) {
  require<Unsupported>(dropout == 0 || !trains || layers == 1, "dropout between recurrent layers has no kernel");
  const int directions = is_bidirectional ? 2 : 1;
  require(layers >= 1 && std::ssize(parameters) / 2 / directions >= layers, "a recurrent layer lacks its weights");
  const size_t per_layer = parameters.size() / (static_cast<size_t>(layers) * directions);
  std::vector<Tensors> finals(initial.size());
  Tensor x = batch_first ? transpose(input, 0, 1) : input;
  for (int depth = 0; depth < layers; ++depth) {
    Tensors outputs;
    for (int which = depth * directions; which < (depth + 1) * directions; ++which) {
      const auto parameter = [&](size_t place) { return parameters.at(which * per_layer + place); };
      Layer layer{parameter(0), parameter(1)};
      if (has_biases) std::tie(layer.input_bias, layer.state_bias) = std::pair(parameter(2), parameter(3));
      if (per_layer % 2 == 1) layer.projection = parameter(per_layer - 1);
      Tensors state;
      for (const Tensor& part : initial) state.push_back(widen(squeeze(slice(part, 0, which, 1), {0})));
      outputs.push_back(run_layer(cell, layer, x, state, which % directions == 1));
      for (size_t part = 0; part < state.size(); ++part) finals[part].push_back(unsqueeze(state[part], 0));
    }
    x = concat(std::move(outputs), 2);
  }
  Tensors results{cast(batch_first ? transpose(x, 0, 1) : x, input.dtype())};
  for (const Tensors& parts : finals) results.push_back(cast(concat(parts, 0), input.dtype()));
  return results;
}

template <Cell cell>
Tensors run_stack_of_one_state(const Tensor& input, const Tensor& initial, const Tensors& parameters, bool has_biases,
                               int layers, double dropout, bool trains, bool is_bidirectional, bool batch_first) {
  return run_stack<cell>(input, {initial}, parameters, has_biases, layers, dropout, trains, is_bidirectional,
                         batch_first);
}

// The workspaces that the next three also give serve only gradients, and are left out.

/// One direction of one LSTM layer, as the CPU runs it. Time is the first dimension, whatever `batch_first` says.
Tensors onednn_layer(const Tensor& x, const Tensor& input_weight, const Tensor& state_weight, const Tensor& input_bias,
                     const Tensor& state_bias, const Tensor& output, const Tensor& memory, bool backwards,
                     const Shape& packed_sizes, int mode, const Sym& width, Ignored, bool has_biases) {
  constexpr int lstm_mode = 2;
  require<Unsupported>(mode == lstm_mode && packed_sizes.empty(), "only an LSTM over a padded batch has a kernel");
  Layer layer{input_weight, state_weight};
  if (has_biases) std::tie(layer.input_bias, layer.state_bias) = std::pair(input_bias, state_bias);
  Tensors state{reshape(widen(output), {x.size(1), width}), reshape(widen(memory), {x.size(1), width})};
  const Tensor outputs = run_layer(lstm_cell, layer, x, state, backwards);
  return {cast(outputs, x.dtype()), cast(reshape(state[0], output.sizes()), output.dtype()),
          cast(reshape(state[1], memory.sizes()), memory.dtype())};
}

/// CUDA's cells. An LSTM's gets only the memory, since its gates have read the last output already.
template <Cell cell>
Tensors fused_cell(const Tensor& from_input, const Tensor& from_state, const Tensor& state,
                   const MaybeTensor& input_bias, const MaybeTensor& state_bias) {
  Tensors next = cell(biased(from_input, input_bias), biased(from_state, state_bias), {widen(state), widen(state)});
  for (Tensor& part : next) part = cast(part, state.dtype());
  return next;
}

}  // namespace

void define_recurrent(Registry& ops) {
  constexpr std::string_view stack =
      "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, "
      "bool batch_first";
  ops.composite(fmt::format("aten::lstm.input(Tensor input, Tensor[] hx, {}) -> (Tensor, Tensor, Tensor)", stack),
                run_stack<lstm_cell>);
  const auto schema = [&](std::string_view name) {
    return fmt::format("aten::{}.input(Tensor input, Tensor hx, {}) -> (Tensor, Tensor)", name, stack);
  };
  ops.composite(schema("gru"), run_stack_of_one_state<gru_cell>);
  ops.composite(schema("rnn_tanh"), run_stack_of_one_state<tanh_cell>);
  ops.composite(schema("rnn_relu"), run_stack_of_one_state<relu_cell>);
  ops.composite(
      "aten::mkldnn_rnn_layer(Tensor input, Tensor weight0, Tensor weight1, Tensor weight2, Tensor weight3, "
      "Tensor hx_, Tensor cx_, bool reverse, int[] batch_sizes, int mode, int hidden_size, int num_layers, "
      "bool has_biases, bool bidirectional, bool batch_first, bool train) -> (Tensor, Tensor, Tensor, Tensor)",
      onednn_layer);
  ops.composite(
      "aten::_thnn_fused_lstm_cell(Tensor input_gates, Tensor hidden_gates, Tensor cx, Tensor? input_bias=None, "
      "Tensor? hidden_bias=None) -> (Tensor, Tensor, Tensor)",
      fused_cell<lstm_cell>);
  ops.composite(
      "aten::_thnn_fused_gru_cell(Tensor input_gates, Tensor hidden_gates, Tensor hx, Tensor? input_bias=None, "
      "Tensor? hidden_bias=None) -> (Tensor, Tensor)",
      fused_cell<gru_cell>);
}

}  // namespace fusee
