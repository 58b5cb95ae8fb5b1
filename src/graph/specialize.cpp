#include "graph/specialize.h"

#include <algorithm>

#include "core/error.h"

namespace fusee {

Graph specialize(const Graph& graph, const std::map<int, Sym>& fixed) {
  const auto fix = [&](Sym& size) {
    if (fixed.empty() || size.is_constant()) return;
    size = substitute(size, [&](const Atom& atom) {
      const auto found = fixed.find(atom.id);
      return found != fixed.end() ? std::optional<Sym>(found->second) : std::nullopt;
    });
  };
  Graph result{.sizes = graph.sizes, .guards = graph.guards, .linked_kernels = graph.linked_kernels};
  for (Guard& guard : result.guards) {
    fix(guard.value);
    const int64_t value = guard.value.hint();
    require<Unsupported>(fixed.empty() || (guard.is_equality ? value == 0 : value >= 0),
                         "the trace does not hold for that size");
  }
  for (const auto& [id, value] : fixed) result.guards.push_back({graph.sizes.at(id) - value, true});

  std::unordered_map<const Node*, Node*> copies;
  for (const auto& node : graph.nodes) {
    Node& copy = *result.nodes.emplace_back(std::make_unique<Node>(*node));
    copies[node.get()] = &copy;
    for (Node*& operand : copy.operands) operand = copies.at(operand);
    std::ranges::for_each(copy.type.sizes, fix);
    for (Attribute& attribute : copy.attributes) {
      if (auto* size = std::get_if<Sym>(&attribute)) fix(*size);
      if (auto* shape = std::get_if<Shape>(&attribute)) std::ranges::for_each(*shape, fix);
    }
  }
  for (const Node* output : graph.outputs) result.outputs.push_back(copies.at(output));
  return result;
}

}  // namespace fusee
