#include "calibrate/probes.h"

#include <algorithm>
#include <functional>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "graph/specialize.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"
#include "passes/freeze/layers.h"
#include "passes/simplify/merge_duplicates.h"
#include "passes/simplify/remove_dead_code.h"
#include "passes/simplify/remove_noops.h"

namespace fusee {
namespace {

Tensor in_f32(Node* value) { return cast(traced_tensor(value), DType::f32); }

Tensor channel_squares(const Layer& layer) {
  const Tensor activations = in_f32(layer.activations());
  Dims others = all_dims(activations.rank());
  std::erase(others, layer.channel_dim());
  return reshape(reduce(activations * activations, others, "sum"), {layer.channels()});
}

/// Each output counts the same, since it has a scale of its own, and a norm often follows it.
Tensors channel_shares(const Tensors& weights_by_channel) {
  const Tensor& weights = weights_by_channel[0];
  // The squares are not shared between the sums, or they would be stored.
  const Tensor totals = maximum(reduce(weights * weights, {1, 2}, "sum"), 1e-30);
  const Tensor shares = reduce(weights * (weights / totals), {0, 2}, "sum");
  return {reshape(shares, {product(shares.sizes())})};
}

/// Moves the nodes from `first` on, which must be inputs, to follow the graph's other inputs.
void hoist_inputs(Graph& graph, size_t first) {
  const auto added = graph.nodes.begin() + static_cast<ptrdiff_t>(first);
  const auto is_input = [](const std::unique_ptr<Node>& node) { return node->op == Prim::input; };
  std::rotate(std::stable_partition(graph.nodes.begin(), added, is_input), added, graph.nodes.end());
}

}  // namespace

Graph with_results_in_f32(const Graph& graph) {
  Graph copy = specialize(graph, {});
  std::ranges::stable_partition(copy.outputs, [](const Node* output) { return is_float(output->type.dtype); });
  {
    const TraceScope trace(copy);
    for (Node*& output : copy.outputs) output = copy.copy(in_f32(output).node);
  }
  remove_noops(copy);
  merge_duplicates(copy);
  remove_dead_code(copy);
  return copy;
}

std::vector<ProbedLayer> add_statistics(Graph& graph, const Freezing& freezing, FunctionRef<bool(size_t)> is_probed) {
  FrozenInputs frozen(graph, freezing.inputs);
  std::vector<Layer> layers;
  for (const auto& node : graph.nodes)
    if (const std::optional<Layer> layer = as_layer(*node, frozen); layer && is_probed(layer->source))
      layers.push_back(*layer);

  const TraceScope trace(graph);
  std::unordered_map<const Node*, const Layer*> by_product;
  for (const Layer& layer : layers) by_product[layer.product] = &layer;
  // The activations may be overwritten later, so they are read beside the layer.
  std::unordered_map<const Node*, Node*> squares;
  rewrite_many(graph, [&](Node& node, Replacements&) {
    if (by_product.contains(&node)) squares[&node] = graph.copy(channel_squares(*by_product.at(&node)).node);
  });

  std::vector<ProbedLayer> probed;
  std::unordered_map<const Node*, size_t> leaders;
  for (const Layer& layer : layers) {
    const Tensor weights = weights_by_channel(layer);
    graph.outputs.push_back(squares.at(layer.product));
    graph.outputs.push_back(graph.copy(frozen.add_packing({weights.node}, &channel_shares)[0].node));
    probed.push_back({layer.source, layer.channels(),
                      leaders.try_emplace(layer.activations(), probed.size()).first->second,
                      2 * product(layer.product->sizes()) * weights.size(1) * weights.size(2)});
  }
  return probed;
}

void add_nan_checks(Graph& graph, const std::vector<size_t>& inputs) {
  const std::vector<Node*> all = graph.inputs();
  std::unordered_map<const Node*, Node*> checks;
  for (const size_t input : inputs) checks[all.at(input)] = nullptr;
  const TraceScope trace(graph);
  rewrite_many(graph, [&](Node& node, Replacements&) {
    if (!checks.contains(&node)) return;
    const Tensor flags = cast(is_nan(at_least_1d(in_f32(&node))), DType::f32);
    checks[&node] = graph.copy(minimum(reduce(flags, all_dims(flags.rank()), "sum"), 1).node);
  });
  for (const size_t input : inputs) graph.outputs.push_back(checks.at(all[input]));
}

void add_gates(Graph& graph, const Freezing& freezing, const std::map<size_t, size_t>& gates, size_t gate_count) {
  const std::vector<Node*> inputs = graph.inputs();
  const size_t first_added = graph.nodes.size();
  std::unordered_map<const Node*, Node*> twins;
  for (const size_t input : freezing.inputs)
    twins[inputs[input]] = graph.add(Prim::input, {}, inputs[input]->attributes);
  const Tensor is_open = traced_tensor(graph.input({DType::boolean, {static_cast<int64_t>(gate_count)}}, {1}));
  hoist_inputs(graph, first_added);

  const std::function<Node*(Node*)> twin_of = [&](Node* node) {
    if (twins.contains(node)) return twins.at(node);
    std::vector<Node*> operands;
    for (Node* operand : node->operands) operands.push_back(twin_of(operand));
    return twins[node] = graph.add(node->op, std::move(operands), node->attributes);
  };
  const FrozenInputs frozen(graph, freezing.inputs);
  const TraceScope trace(graph);
  rewrite(graph, [&](Node& node) -> Node* {
    const std::optional<Layer> layer = as_layer(node, frozen);
    if (!layer || !gates.contains(layer->source)) return nullptr;
    Node* exact = graph.add(node.op, {node.operands[0], twin_of(node.operands[1])}, node.attributes);
    const Tensor gate = slice(is_open, 0, static_cast<int64_t>(gates.at(layer->source)), 1);
    return where(gate, traced_tensor(&node), traced_tensor(exact)).node;
  });
}

}  // namespace fusee
