// The scheduler goes from one start or call-out to the next, and moves only the nodes that stood before that one. So no
// value of a later layer is made early, and held.

#include "passes/overlap_collectives.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

namespace fusee {
namespace {

using Nodes = std::vector<const Node*>;

class Scheduler {
 public:
  explicit Scheduler(const Graph& graph) {
    std::unordered_map<const Node*, Nodes> readers;
    for (const auto& node : graph.nodes) {
      Nodes& needs = needs_[node.get()] = {node->operands.begin(), node->operands.end()};
      if (node->op == Prim::update) needs.insert(needs.end(), readers[needs[0]].begin(), readers[needs[0]].end());
      for (const Node* operand : node->operands) readers[viewed(operand)].push_back(node.get());
    }
    for (const auto& node : graph.nodes) take(node.get());
    place_before(pending_);
  }

  std::unordered_map<const Node*, size_t> positions;

 private:
  bool is_placed(const Node* node) const { return positions.contains(node); }
  void place(const Node* node) { positions.try_emplace(node, positions.size()); }

  void take(const Node* node) {
    if (node->op == Prim::collective || node->op == Prim::call_out) {
      // The host's operator may use any tensor that an argument aliases, and keeps no one waiting.
      if (node->op == Prim::call_out) place_all_but_waits();
      place_before(needs_.at(node));
    } else if (node->op != Prim::input && node->op != Prim::result) {
      return pending_.push_back(node);
    }
    place(node);
  }

  void place_all_but_waits() {
    for (const Node* node : pending_)
      if (node->op != Prim::wait && std::ranges::all_of(needs_.at(node), [&](auto* x) { return is_placed(x); }))
        place(node);
  }

  /// Places these nodes and all that they need. Before each wait comes whatever can be done without it.
  void place_before(const Nodes& goals) {
    std::unordered_set<const Node*> needed(goals.begin(), goals.end());
    for (const Node* node : std::views::reverse(pending_))
      if (needed.contains(node)) needed.insert(needs_.at(node).begin(), needs_.at(node).end());
    for (const Node* node : pending_) {
      if (is_placed(node) || !needed.contains(node)) continue;
      if (node->op == Prim::wait) place_all_but_waits();
      place(node);
    }
    std::erase_if(pending_, [&](const Node* node) { return is_placed(node); });
  }

  /// A node's operands, and for an update also those that read what it overwrites.
  std::unordered_map<const Node*, Nodes> needs_;
  Nodes pending_;
};

int count_hidden(const Graph& graph) {
  std::unordered_map<const Node*, int> anchors_before;
  int anchors = 0;
  int hidden = 0;
  for (const auto& node : graph.nodes) {
    if (node->is(Family::anchor)) ++anchors;
    if (node->op == Prim::collective) anchors_before[node.get()] = anchors;
    if (node->op == Prim::wait && anchors_before.at(node->operands[0]) < anchors) ++hidden;
  }
  return hidden;
}

}  // namespace

int overlap_collectives(Graph& graph) {
  if (std::ranges::count(graph.nodes, Prim::collective, &Node::op) == 0) return 0;
  const Scheduler scheduler(graph);
  std::ranges::sort(graph.nodes, {}, [&](const auto& node) { return scheduler.positions.at(node.get()); });
  return count_hidden(graph);
}

}  // namespace fusee
