#include "compile/part_graph.h"

#include <algorithm>

#include "core/size_ids.h"
#include "kernel/fusion/placement.h"

namespace fusee {
namespace {

template <class AnyNode, class Visit>
void for_each_size(AnyNode& node, Visit visit) {
  std::ranges::for_each(node.type.sizes, visit);
  for (auto& attribute : node.attributes) {
    if (auto* size = std::get_if<Sym>(&attribute)) visit(*size);
    if (auto* shape = std::get_if<Shape>(&attribute)) std::ranges::for_each(*shape, visit);
  }
}

}  // namespace

bool has_own_strides(const Node& node) {
  return node.op == Prim::input || node.op == Prim::update || node.op == Prim::copy || node.op == Prim::result;
}

std::set<int> sizes_used_by(const Node& node) {
  std::set<int> ids;
  for_each_size(node, [&](const Sym& size) { collect_size_ids(size, ids); });
  return ids;
}

PartGraph::PartGraph(const Graph& whole, const std::vector<const Node*>& nodes, const std::vector<int64_t>& lowest)
    : graph_{.linked_kernels = whole.linked_kernels} {
  std::set<int> ids;
  for (const Node* node : nodes) ids.merge(sizes_used_by(*node));
  size_ids_.assign(ids.begin(), ids.end());
  for (const int id : ids) graph_.add_size(lowest[id], std::max(whole.sizes[id].hint(), lowest[id]));
}

Sym PartGraph::renumbered(const Sym& size) const {
  return substitute(size, [&](const Atom& atom) {
    return std::optional(graph_.sizes[std::ranges::lower_bound(size_ids_, atom.id) - size_ids_.begin()]);
  });
}

Node& PartGraph::add_like(const Node& node) {
  Node& copy = *graph_.nodes.emplace_back(std::make_unique<Node>(node));
  for_each_size(copy, [&](Sym& size) { size = size.is_constant() ? size : renumbered(size); });
  return copy;
}

void PartGraph::add_input(const Node& node) {
  const Shape strides = has_own_strides(node) ? kernel::strides_of(node) : contiguous_strides(node.sizes());
  copies_[&node] = &add_like({Prim::input, {}, {node.type.dtype, node.sizes(), strides}, node.type});
  // Passes expect the inputs first.
  std::rotate(graph_.nodes.begin() + input_count_++, graph_.nodes.end() - 1, graph_.nodes.end());
}

void PartGraph::add(const Node& node) {
  Node& copy = *(copies_[&node] = &add_like(node));
  for (Node*& operand : copy.operands) operand = copies_.at(operand);
}

void PartGraph::add_copy(const Node& node) {
  graph_.origin = node.origin;
  graph_.outputs.push_back(graph_.copy(copies_.at(&node)));
}

void PartGraph::add_numbers(const std::vector<const Node*>& reads) {
  graph_.origin = reads.at(0)->origin;
  std::vector<Node*> numbers;
  for (const Node* read : reads) numbers.push_back(graph_.reshape(copies_.at(read->operands[0]), {1}));
  graph_.outputs.push_back(graph_.copy(numbers.size() == 1 ? numbers[0] : graph_.add(Prim::concat, numbers, {Sym(0)})));
}

}  // namespace fusee
