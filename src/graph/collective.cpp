#include "graph/collective.h"

#include <unordered_set>

namespace fusee {
namespace {

const Node& start_of(const Node& node) { return node.op == Prim::wait ? *node.operands[0] : node; }

}  // namespace

Collective collective_of(const Node& node) {
  const Node& start = start_of(node);
  return {start.kind(), start.how(), {start.group_name(), start.group_rank(), start.group_size()}, start.counts()};
}

Node* add_collective(Graph& graph, Node* value, const Collective& collective) {
  const auto& [kind, how, group, counts] = collective;
  Node* start = graph.add(Prim::collective, {graph.copy(value)},
                          {kind, how, group.name, Sym(group.rank), Sym(group.ranks), counts});
  return graph.add(Prim::wait, {start});
}

Node* sent_by(const Node& node) { return start_of(node).operands[0]->operands[0]; }

void erase_collectives(Graph& graph, const std::vector<const Node*>& waits) {
  std::unordered_set<const Node*> gone(waits.begin(), waits.end());
  for (const Node* wait : waits) gone.insert(wait->operands[0]);
  for (const auto& node : graph.nodes)
    for (const Node* operand : node->operands)
      if (gone.contains(operand)) gone.insert(node.get());
  std::erase_if(graph.nodes, [&](const auto& node) { return gone.contains(node.get()); });
}

}  // namespace fusee
