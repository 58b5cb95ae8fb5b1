#include "kernel/fusion/group.h"

#include <fmt/core.h>

#include "graph/cells.h"
#include "kernel/fusion/placement.h"

namespace fusee::kernel {
namespace {

class Extractor {
 public:
  Extractor(Group& group, const std::unordered_set<const Node*>& stored) : group_(group), stored_(stored) {}

  Node* computed(const Node& node) { return append(node, operands_of(node)); }

  std::vector<Node*> operands_of(const Node& node) {
    std::vector<Node*> operands;
    for (const Node* operand : node.operands)
      operands.push_back(node.op == Prim::update && operands.size() == 1 ? destination(*operand, node)
                                                                         : value(*operand));
    return operands;
  }

  Node* append(const Node& node, std::vector<Node*> operands) {
    Node* copy =
        group_.graph.nodes
            .emplace_back(std::make_unique<Node>(Node{node.op, std::move(operands), node.attributes, node.type}))
            .get();
    if (node.is(Family::anchor)) {
      copy->layout = node.layout;
      group_.anchor = copy;
    }
    return copy;
  }

  Node* value(const Node& node) {
    if (const auto found = copies_.find(&node); found != copies_.end()) return found->second;
    // Within a kernel, a copy is its operand.
    if (!stored_.contains(&node))
      return copies_[&node] = node.op == Prim::copy ? value(*node.operands[0]) : computed(node);
    group_.sources.push_back(&node);
    return copies_[&node] = group_.graph.input(node.type, strides_of(node));
  }

 private:
  /// A destination names places in the base, even if the values there are stored elsewhere too.
  Node* destination(const Node& link, const Node& update) {
    if (&link == update.operands[0]) return value(link);
    std::vector<Node*> operands;
    for (const Node* operand : link.operands)
      operands.push_back(operands.empty() ? destination(*operand, update) : value(*operand));
    return append(link, std::move(operands));
  }

  Group& group_;
  const std::unordered_set<const Node*>& stored_;
  std::unordered_map<const Node*, Node*> copies_;
};

}  // namespace

Group extract_group(const Graph& graph, const Node& root, const std::unordered_set<const Node*>& stored) {
  Group group;
  group.graph.sizes = graph.sizes;
  Node* result = Extractor(group, stored).computed(root);
  if (!root.is(Family::storage)) result = group.graph.add(Prim::copy, {result}, {strides_of(root)});
  group.graph.outputs = {result};
  return group;
}

Group extract_parts(const Graph& graph, const Node& root, std::span<Node* const> parts, int dim, const Sym& start,
                    const std::unordered_set<const Node*>& stored) {
  Group group;
  Graph& own = group.graph;
  own.sizes = graph.sizes;
  Extractor extractor(group, stored);
  Node* base = extractor.value(root);
  std::vector<Node*> values;
  for (const Node* part : parts) values.push_back(extractor.value(*part));
  Node* value = values.size() == 1 ? values[0] : own.add(Prim::concat, values, {Sym(dim)});
  Node* destination = own.add(Prim::slice, {base}, {Sym(dim), start, value->sizes()[dim], Sym(1)});
  own.outputs = {own.add(Prim::update, {base, destination, value}, {replacing})};
  return group;
}

Group extract_fused(const Graph& graph, const std::vector<const Node*>& roots,
                    const std::unordered_set<const Node*>& inputs) {
  Group group{.is_fused = true};
  group.graph.sizes = graph.sizes;
  Extractor extractor(group, inputs);
  std::vector<std::vector<Node*>> operands;
  for (const Node* root : roots)
    operands.push_back(root->op == Prim::update ? extractor.operands_of(*root) : std::vector{extractor.value(*root)});
  for (size_t i = 0; i < roots.size(); ++i)
    group.graph.outputs.push_back(roots[i]->op == Prim::update
                                      ? extractor.append(*roots[i], operands[i])
                                      : group.graph.add(Prim::copy, operands[i], {strides_of(*roots[i])}));
  group.anchor = nullptr;
  return group;
}

std::string name_for(const Group& group) {
  if (group.is_fused) return "fusee_fused_rows";
  const Node& root = group.root();
  const Node& main = group.anchor != nullptr ? *group.anchor : root.op == Prim::copy ? *root.operands[0] : root;
  Shape sizes = main.sizes();
  if (main.op == Prim::matmul || main.op == Prim::packed_matmul) sizes.push_back(depth_of(main));
  std::string shape;
  for (const Sym& size : sizes)
    if (size != 1) shape += (shape.empty() ? "_" : "x") + (size.is_constant() ? size.str() : "n");
  return fmt::format("fusee_{}{}", main.is(Family::view) || main.op == Prim::input ? "copy" : main.traits().name,
                     shape);
}

}  // namespace fusee::kernel
