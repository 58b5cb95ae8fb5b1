#include "graph/rewrite.h"

#include <algorithm>
#include <span>
#include <utility>

#include "core/error.h"
#include "core/interrupts.h"

namespace fusee {
namespace {

/// Until when each value that an update overwrites may be read, in positions of the graph before it is rewritten.
class Lifetimes {
 public:
  explicit Lifetimes(const Graph& graph) {
    for (size_t position = 0; position < graph.nodes.size(); ++position)
      if (const Node& node = *graph.nodes[position]; node.op == Prim::update) overwritten_[node.operands[0]] = position;
    if (overwritten_.empty()) return;
    for (const Node* output : graph.outputs) last_read_[output] = graph.nodes.size();
    for (size_t position = graph.nodes.size(); position-- > 0;) {
      const Node& node = *graph.nodes[position];
      const size_t until = node.is(Family::view) ? std::max(position, last_read_[&node]) : position;
      for (const Node* operand : node.operands) last_read_[operand] = std::max(last_read_[operand], until);
    }
  }

  bool readable(const Node* value, size_t position) const {
    if (overwritten_.empty()) return true;
    const auto found = overwritten_.find(viewed(value));
    return found == overwritten_.end() || position <= found->second;
  }

  bool outlasts_readers(const Node* replacement, const Node* of) const {
    const auto found = last_read_.find(of);
    return found == last_read_.end() || readable(replacement, found->second);
  }

 private:
  std::unordered_map<const Node*, size_t> overwritten_;
  std::unordered_map<const Node*, size_t> last_read_;
};

/// Takes back what a visit did, if it would have an overwritten value read. The visit added the nodes from `first` on.
void undo_if_stale(Graph& graph, size_t first, Replacements& replacements, const Lifetimes& lifetimes,
                   size_t position) {
  const Node* visited = graph.nodes[first - 1].get();
  const auto added = std::span(graph.nodes).subspan(first);
  const auto reads_in_time = [&](const std::unique_ptr<Node>& node) {
    return std::ranges::all_of(node->operands, [&](const Node* value) { return lifetimes.readable(value, position); });
  };
  const auto found = replacements.find(visited);
  if (std::ranges::all_of(added, reads_in_time) &&
      (found == replacements.end() || lifetimes.outlasts_readers(found->second, visited)))
    return;
  replacements.erase(visited);
  for (const auto& node : added)
    std::erase_if(replacements, [&](const auto& entry) { return entry.second == node.get(); });
  graph.nodes.resize(first);
}

}  // namespace

int rewrite_many(Graph& graph, FunctionRef<void(Node&, Replacements&)> visit) {
  Replacements replacements;
  const auto redirect = [&](std::vector<Node*>& values) {
    for (Node*& value : values)
      if (const auto found = replacements.find(value); found != replacements.end()) value = found->second;
  };
  const Lifetimes lifetimes(graph);
  std::vector<std::unique_ptr<Node>> old = std::exchange(graph.nodes, {});
  for (size_t position = 0; position < old.size(); ++position) {
    Node& node = *graph.nodes.emplace_back(std::move(old[position]));
    redirect(node.operands);
    if (replacements.contains(&node)) continue;
    poll_interrupts();
    graph.origin = node.origin;
    const size_t first_added = graph.nodes.size();
    try {
      visit(node, replacements);
      // Sizes that only a guard makes equal are different expressions, and the readers' types hold the old ones.
      if (const auto found = replacements.find(&node); found != replacements.end())
        found->second = graph.reshape(found->second, node.sizes());
    } catch (const Error& error) {
      fail("{}, in {}", error.what(), node.origin ? *node.origin : node.traits().name);
    }
    undo_if_stale(graph, first_added, replacements, lifetimes, position);
  }
  redirect(graph.outputs);
  return static_cast<int>(replacements.size());
}

int rewrite(Graph& graph, FunctionRef<Node*(Node&)> rule) {
  return rewrite_many(graph, [&](Node& node, Replacements& replacements) {
    if (Node* replacement = rule(node); replacement != nullptr && replacement != &node)
      replacements[&node] = replacement;
  });
}

}  // namespace fusee
