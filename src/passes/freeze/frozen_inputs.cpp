#include "passes/freeze/frozen_inputs.h"

#include <algorithm>
#include <functional>

#include "dispatch/trace.h"
#include "graph/resemblance.h"
#include "graph/text.h"

namespace fusee {

FrozenInputs::FrozenInputs(Graph& graph, const std::vector<size_t>& positions)
    : graph_(graph), inputs_(graph.inputs()) {
  for (size_t input : positions) frozen_.insert(inputs_.at(input));
}

bool FrozenInputs::is_source_of(const Node* node) const { return frozen_.contains(underlying(node)); }

size_t FrozenInputs::position_of(const Node* input) const {
  return std::ranges::find(inputs_, input) - inputs_.begin();
}

bool FrozenInputs::holds(const Node* node) const {
  if (node == nullptr || !is_source_of(node)) return false;
  const auto is_static = [](const Attribute& attribute) {
    const auto* size = std::get_if<Sym>(&attribute);
    const auto* shape = std::get_if<Shape>(&attribute);
    return (size == nullptr || size->is_constant()) &&
           (shape == nullptr || std::ranges::all_of(*shape, &Sym::is_constant));
  };
  for (;; node = node->operands[0]) {
    if (!std::ranges::all_of(node->attributes, is_static) || product(node->sizes()) == 0 ||
        (node->type.dtype != DType::f32 && !is_half(node->type.dtype)))
      return false;
    if (node->op == Prim::input) return true;
  }
}

Tensors FrozenInputs::add_packing(const std::vector<const Node*>& values, FunctionRef<Tensors(const Tensors&)> make) {
  Graph recipe;
  Packing packing;
  const TraceScope trace(recipe);
  const std::function<Node*(const Node*)> replayed = [&](const Node* node) {
    if (node->op != Prim::input) return recipe.replay(*node, replayed(node->operands[0]));
    packing.sources.push_back(position_of(node));
    return recipe.input(node->type, node->strides());
  };
  Tensors operands;
  for (const Node* value : values) operands.push_back(traced_tensor(replayed(value)));
  for (const Tensor& result : make(operands)) recipe.outputs.push_back(recipe.copy(result.node));
  packing.recipe = to_text(recipe);
  Tensors& made = made_[{packing.sources, packing.recipe}];
  if (!made.empty()) return made;
  for (const Node* output : recipe.outputs) {
    made.push_back(traced_tensor(graph_.input(output->type, output->strides())));
    const auto last_input = std::ranges::find(graph_.nodes, inputs_.back(), &std::unique_ptr<Node>::get);
    std::rotate(last_input + 1, graph_.nodes.end() - 1, graph_.nodes.end());
    inputs_.push_back(made.back().node);
  }
  graph_.packings.push_back(std::move(packing));
  return made;
}

void FrozenInputs::empty_unread_sources() {
  const Users users = users_of(graph_);
  for (const Packing& packing : graph_.packings)
    for (size_t source : packing.sources) {
      Node& input = *inputs_[source];
      if (!users.at(&input).empty()) continue;
      input.type.sizes = {0};
      input.layout = {};
      input.attributes = {input.type.dtype, Shape{0}, Shape{1}};
    }
}

}  // namespace fusee
