#include "passes/freeze/frozen_inputs.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "dispatch/trace.h"
#include "graph/resemblance.h"
#include "graph/text.h"
#include "passes/analysis/dequantized.h"

namespace fusee {

namespace {

/// Recipes are replayed by recursion.
constexpr int deepest_recipe = 256;

bool is_static(const Attribute& attribute) {
  const auto* size = std::get_if<Sym>(&attribute);
  const auto* shape = std::get_if<Shape>(&attribute);
  return (size == nullptr || size->is_constant()) &&
         (shape == nullptr || std::ranges::all_of(*shape, &Sym::is_constant));
}

/// A fault belongs to the call, where it names the user's line.
bool fits_recipe(const Node& node) {
  const bool may_fault =
      node.op == Prim::check_index || ((node.op == Prim::div || node.op == Prim::rem) && !is_float(node.type.dtype));
  return !node.is(Family::storage) && !may_fault && std::ranges::all_of(node.attributes, is_static) &&
         product(node.sizes()) != 0;
}

}  // namespace

const Node* repeated_value(const Node* node, int rank) {
  const auto keeps_last = [&](const Node& source) {
    return source.rank() >= rank &&
           std::equal(source.sizes().end() - rank, source.sizes().end(), node->sizes().end() - rank);
  };
  while (node->rank() > rank && (node->op == Prim::expand || node->op == Prim::reshape) &&
         keeps_last(*node->operands[0]))
    node = node->operands[0];
  return node->rank() == rank ? node : nullptr;
}

FrozenInputs::FrozenInputs(Graph& graph, const std::vector<size_t>& positions)
    : graph_(graph), inputs_(graph.inputs()) {
  for (const size_t position : positions) positions_[inputs_.at(position)] = position;
  // In this order, each node finds its operands' answers.
  for (const auto& node : graph.nodes) origin_of(node.get());
}

FrozenInputs::Origin FrozenInputs::origin_of(const Node* node) const {
  if (const auto known = origins_.find(node); known != origins_.end()) return known->second;
  Origin origin{.depth = fits_recipe(*node) && (node->op != Prim::input || positions_.contains(node)) ? 0 : -1,
                .has_weights = node->op == Prim::input};
  for (const Node* operand : node->operands) {
    if (origin.depth < 0) break;
    const Origin earlier = origin_of(operand);
    origin.depth =
        earlier.depth < 0 || earlier.depth == deepest_recipe ? -1 : std::max(origin.depth, earlier.depth + 1);
    origin.has_weights |= earlier.has_weights;
  }
  return origins_[node] = origin;
}

bool FrozenInputs::determines(const Node* node) const {
  const Origin origin = origin_of(node);
  return origin.depth >= 0 && origin.has_weights;
}

bool FrozenInputs::holds(const Node* node) const {
  return node != nullptr && determines(node) && (node->type.dtype == DType::f32 || is_half(node->type.dtype));
}

bool FrozenInputs::are_quantized(const Node* weights) const {
  // A byte may hold two codes.
  return std::ranges::any_of(sources_of(weights), [&](size_t source) {
    const Type& type = inputs_[source]->type;
    return is_byte(type.dtype) && 2 * product(type.sizes).hint() >= product(weights->sizes()).hint();
  });
}

bool FrozenInputs::is_source_of(const Node* node) const { return determines(underlying(node)); }

std::vector<size_t> FrozenInputs::sources_of(const Node* node) const {
  std::vector<size_t> sources;
  std::unordered_set<const Node*> seen{node};
  for (std::vector<const Node*> pending{node}; !pending.empty();) {
    const Node* next = pending.back();
    pending.pop_back();
    if (next->op == Prim::input) sources.push_back(positions_.at(next));
    std::ranges::copy_if(next->operands, std::back_inserter(pending),
                         [&](const Node* x) { return seen.insert(x).second; });
  }
  std::ranges::sort(sources);
  return sources;
}

size_t FrozenInputs::largest_source_of(const Node* node) const {
  return std::ranges::max(sources_of(node), {},
                          [&](size_t source) { return product(inputs_[source]->sizes()).constant(); });
}

Tensors FrozenInputs::add_packing(const std::vector<const Node*>& values, FunctionRef<Tensors(const Tensors&)> make) {
  Graph recipe;
  Packing packing;
  const TraceScope trace(recipe);
  std::unordered_map<const Node*, Node*> copies;
  const std::function<Node*(const Node*)> replayed = [&](const Node* node) {
    if (copies.contains(node)) return copies.at(node);
    if (node->op == Prim::input) packing.sources.push_back(positions_.at(node));
    std::vector<Node*> operands;
    for (const Node* operand : node->operands) operands.push_back(replayed(operand));
    return copies[node] = recipe.add(node->op, std::move(operands), node->attributes);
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
  for (Node* input : inputs_) {
    if (!positions_.contains(input) || !users.at(input).empty()) continue;
    input->type.sizes = {0};
    input->layout = {};
    input->attributes = {input->type.dtype, Shape{0}, Shape{1}};
  }
}

}  // namespace fusee
