#include "import/layout_assertions.h"

#include <algorithm>
#include <set>

#include "ops/numbers/numbers.h"

namespace fusee::pt2 {
namespace {

bool names_any(const Argument& argument, const std::set<std::string>& names) {
  return (argument.kind == Argument::Kind::number && names.contains(argument.name)) ||
         std::ranges::any_of(argument.items, [&](const Argument& item) { return names_any(item, names); });
}

bool asks_about_layout(const Node& node, const Graph& graph) {
  if (node.target != "aten::sym_storage_offset" && node.target != "aten::sym_stride.int") return false;
  const auto declared = graph.integers.find(node.outputs.empty() ? "" : node.outputs[0].name);
  return declared != graph.integers.end() && !declared->second.example;
}

}  // namespace

void drop_layout_assertions(Graph& graph) {
  std::set<std::string> dropped;
  std::vector<Node> kept;
  for (const Node& node : graph.nodes) {
    const bool is_derived =
        std::ranges::any_of(node.inputs, [&](const auto& input) { return names_any(input.second, dropped); });
    // Any other use needs the number, and is refused by name.
    if (is_derived && !is_arithmetic(node.target) && node.target != "aten::_assert_scalar" &&
        !node.target.starts_with("aten::sym_constrain_range"))
      return;
    if (!is_derived && !asks_about_layout(node, graph)) {
      kept.push_back(node);
      continue;
    }
    for (const Argument& output : node.outputs) dropped.insert(output.name);
  }
  graph.nodes = std::move(kept);
}

}  // namespace fusee::pt2
