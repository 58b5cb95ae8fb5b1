#include "passes/freeze/keep_bytes.h"

#include <algorithm>
#include <unordered_map>

#include "graph/rewrite.h"
#include "graph/windows.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

/// The `to_cells` that has an image's pixels as its rows, if that is the only thing done with `view`.
Node* cells_through(const Node& image, const Node& view, const Users& users) {
  if (view.op != Prim::permute || view.dims() != channels_last(image.rank())) return nullptr;
  Node* link = nullptr;
  for (const Node* from = &view; link == nullptr || link->op == Prim::reshape; from = link) {
    if (users.at(from).size() != 1) return nullptr;
    link = users.at(from)[0];
  }
  // A stream that no ReLU bounds may have a few huge channels, which would wipe out their neighbours for good.
  return link->op == Prim::to_cells && link->weight_zero() == 0 && link->operands[0]->sizes()[1] == image.sizes()[1]
             ? link
             : nullptr;
}

}  // namespace

int keep_bytes(Graph& graph) {
  const Users users = users_of(graph);
  // For each image, its cells.
  std::unordered_map<const Node*, Node*> quantized;
  for (const auto& node : graph.nodes) {
    const std::vector<Node*>& readers = users.at(node.get());
    if (node->rank() < 3 || node->type.dtype != DType::f32 || !node->is(Family::elementwise) || readers.size() < 2 ||
        !std::all_of(readers.begin() + 1, readers.end(), [](const Node* reader) { return reader->op == Prim::add; }))
      continue;
    if (Node* cells = cells_through(*node, *readers[0], users)) quantized[node.get()] = cells;
  }
  if (quantized.empty()) return 0;

  // The additions are changed where they stand, so that the nodes above keep their addresses.
  std::unordered_map<const Node*, Node*> restored;
  int count = 0;
  rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::to_cells) {
      for (Node*& operand : node.operands)
        if (node.op == Prim::add && restored.contains(operand)) {
          operand = restored.at(operand);
          ++count;
        }
      return nullptr;
    }
    const Node* image = viewed(node.operands[0]);
    if (!quantized.contains(image) || quantized.at(image) != &node) return nullptr;
    const Dims order = channels_last(image->rank());
    Node* values =
        graph.add(Prim::from_cells, {&node}, {Sym(node.cell_size()), image->sizes()[1], Sym(node.weight_zero())});
    restored[image] = graph.permute(graph.reshape(values, pick(image->sizes(), order)), inverse_permutation(order));
    return nullptr;
  });
  remove_dead_code(graph);
  return count;
}

}  // namespace fusee
