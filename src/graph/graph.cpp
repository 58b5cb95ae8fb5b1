#include "graph/graph.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "core/error.h"

namespace fusee {
namespace {

std::vector<Type> types_of(const std::vector<Node*>& nodes) {
  std::vector<Type> types(nodes.size());
  std::ranges::transform(nodes, types.begin(), &Node::type);
  return types;
}

bool writes_into_base(const Node& update) {
  const Node* base = update.operands[0];
  const Node* destination = update.operands[1];
  while (destination->is(Family::view) || destination->op == Prim::gather) destination = destination->operands[0];
  return destination == base && (base->op == Prim::input || base->op == Prim::copy || base->op == Prim::update);
}

}  // namespace

const Attribute& Node::attribute(const AttributePositions& positions, std::string_view name) const {
  const int8_t position = positions[static_cast<size_t>(op)];
  require(position >= 0, "the primitive {} has no attribute '{}'", traits().name, name);
  return attributes[position];
}

std::string Node::combine() const {
  if (op == Prim::scatter) return std::get<bool>(attributes[0]) ? "sum" : replacing;
  return op == Prim::scatter_reduce ? kind() : std::get<std::string>(attribute(positions_of("combine"), "combine"));
}

Dims Node::dims() const {
  Dims result;
  for (const Sym& dim : std::get<Shape>(attribute(positions_of("dims"), "dims")))
    result.push_back(static_cast<int>(dim.constant()));
  return result;
}

int Node::innermost_dim() const {
  const Dims order = memory_order();
  const auto found = std::find_if(order.rbegin(), order.rend(), [&](int dim) { return sizes()[dim] != 1; });
  return found == order.rend() ? -1 : *found;
}

std::optional<double> Node::number() const {
  if (op != Prim::full) return std::nullopt;
  if (const auto* real = std::get_if<double>(&value())) return *real;
  if (const Sym& integer = std::get<Sym>(value()); integer.is_constant())
    return static_cast<double>(integer.constant());
  return std::nullopt;
}

Sym Graph::add_size(int64_t lowest, int64_t hint) {
  return sizes.emplace_back(Sym::size(static_cast<int>(sizes.size()), lowest, hint));
}

Node* Graph::add(Prim op, std::vector<Node*> operands, Attributes attributes) {
  Type type = infer_type(op, types_of(operands), attributes);
  nodes.push_back(
      std::make_unique<Node>(Node{op, std::move(operands), std::move(attributes), std::move(type), {}, origin}));
  return nodes.back().get();
}

Node* Graph::full(const Type& type, double value) {
  return add(Prim::full, {},
             {type.dtype, type.sizes, is_float(type.dtype) ? Attribute(value) : Sym(std::llround(value))});
}

Node* Graph::reshape(Node* value, const Shape& sizes) {
  return value->sizes() == sizes ? value : add(Prim::reshape, {value}, {sizes});
}

Node* Graph::permute(Node* value, const Dims& dims) {
  return std::ranges::is_sorted(dims) ? value : add(Prim::permute, {value}, {as_shape(dims)});
}

Node* Graph::replay(const Node& node, Node* source) {
  std::vector<Node*> operands = node.operands;
  operands[0] = source;
  return add(node.op, std::move(operands), node.attributes);
}

std::vector<Node*> Graph::inputs() const {
  std::vector<Node*> found;
  for (const auto& node : nodes)
    if (node->op == Prim::input) found.push_back(node.get());
  return found;
}

Users users_of(const Graph& graph) {
  Users users;
  for (const auto& node : graph.nodes) {
    users.try_emplace(node.get());
    for (const Node* operand : node->operands) users[operand].push_back(node.get());
  }
  return users;
}

const Node* viewed(const Node* node) {
  while (node->is(Family::view)) node = node->operands[0];
  return node;
}

Index source_index(const Node& view, const Index& index) {
  const Shape& source_sizes = view.operands[0]->sizes();
  Index source = index;
  switch (view.op) {
    case Prim::reshape:
      return reshape_index(index, view.sizes(), source_sizes);
    case Prim::permute:
      return pick(index, inverse_permutation(view.dims()));
    case Prim::expand:
      for (size_t dim = 0; dim < source.size(); ++dim)
        if (source_sizes[dim] == 1) source[dim] = 0;
      return source;
    case Prim::slice:
      source[view.dim()] = view.start() + index[view.dim()] * view.step();
      return source;
    case Prim::window:
      source[view.dim()] = index[view.dim()] * view.step() + index.back() * view.dilation();
      source.pop_back();
      return source;
    default:
      fail("{} is not a view", view.traits().name);
  }
}

void verify(const Graph& graph) {
  std::unordered_set<const Node*> defined;
  std::unordered_set<const Node*> overwritten;
  for (const auto& node : graph.nodes) {
    const size_t position = defined.size();
    for (const Node* operand : node->operands) {
      require(defined.contains(operand), "%{} uses a value that is not defined before it", position);
      require(!overwritten.contains(viewed(operand)), "%{} reads a value that an update has overwritten", position);
      require((operand->op == Prim::collective) == (node->op == Prim::wait),
              "%{} breaks the rule that a collective is read by a wait, and by nothing else", position);
    }
    const Type type = infer_type(node->op, types_of(node->operands), node->attributes);
    if (type != node->type) fail("%{} is marked {} but gives {}", position, node->type.str(), type.str());
    require(node->layout.order.empty() || std::ranges::is_permutation(node->layout.order, all_dims(node->rank())),
            "%{} has a layout that does not fit its rank", position);
    if (node->op == Prim::update) {
      require(writes_into_base(*node), "%{} has a destination that does not lie in its base's storage", position);
      overwritten.insert(node->operands[0]);
    }
    if (node->op == Prim::collective) {
      const Node* sent = node->operands[0];
      require(sent->op == Prim::copy && sent->strides() == contiguous_strides(sent->sizes()),
              "%{} does not send a row-major copy", position);
    }
    if (node->op == Prim::collective || node->op == Prim::wait) overwritten.insert(node->operands[0]);
    defined.insert(node.get());
  }
  for (const Node* output : graph.outputs) require(defined.contains(output), "an output is not defined");
}

}  // namespace fusee
