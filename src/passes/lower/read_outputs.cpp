#include "passes/lower/read_outputs.h"

#include <algorithm>

namespace fusee {
namespace {

bool can_stand_for(const Node& copy, const Node& value, const std::vector<Node*>& users) {
  const Dims order = value.memory_order();
  // An output's rows have no padding, which only a kernel that reads across the rows would miss.
  const auto reads_in_order = [](const Node* user) { return user->is(Family::elementwise) || user->op == Prim::copy; };
  return pick(copy.strides(), order) == contiguous_strides(pick(value.sizes(), order)) &&
         (value.layout.padded_dims == 0 || std::ranges::all_of(users, reads_in_order));
}

}  // namespace

int read_outputs(Graph& graph) {
  const Users users = users_of(graph);
  std::unordered_map<const Node*, Node*> copies;
  for (Node* output : graph.outputs) {
    if (output->op != Prim::copy || !users.at(output).empty()) continue;
    const Node& value = *output->operands[0];
    const bool is_computed = value.is(Family::elementwise) || value.is(Family::anchor);
    if (is_computed && users.at(&value).size() > 1 && can_stand_for(*output, value, users.at(&value)))
      copies.emplace(&value, output);
  }
  if (copies.empty()) return 0;

  // Each copy moves up to follow its value.
  std::unordered_map<const Node*, size_t> ranks;
  for (const auto& node : graph.nodes) ranks.emplace(node.get(), 2 * ranks.size());
  for (const auto& [value, copy] : copies) {
    ranks[copy] = ranks.at(value) + 1;
    copy->layout = {value->layout.order};
    for (Node* user : users.at(value))
      if (user != copy) std::ranges::replace(user->operands, value, copy);
  }
  std::ranges::sort(graph.nodes, {}, [&](const auto& node) { return ranks.at(node.get()); });
  return static_cast<int>(copies.size());
}

}  // namespace fusee
