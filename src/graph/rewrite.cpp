#include "graph/rewrite.h"

#include <utility>

#include "core/error.h"

namespace fusee {

int rewrite_many(Graph& graph, FunctionRef<void(Node&, Replacements&)> visit) {
  Replacements replacements;
  const auto redirect = [&](std::vector<Node*>& values) {
    for (Node*& value : values)
      if (const auto found = replacements.find(value); found != replacements.end()) value = found->second;
  };
  for (auto& owned : std::exchange(graph.nodes, {})) {
    Node& node = *graph.nodes.emplace_back(std::move(owned));
    redirect(node.operands);
    graph.origin = node.origin;
    if (replacements.contains(&node)) continue;
    try {
      visit(node, replacements);
    } catch (const Error& error) {
      fail("{}, in {}", error.what(), node.origin ? *node.origin : node.traits().name);
    }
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
