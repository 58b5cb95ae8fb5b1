#include "passes/freeze/approximate_activations.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "graph/rewrite.h"

namespace fusee {
namespace {

/// Whether a node is `1 + x`, which only divides. An error of `x` then does not grow.
bool is_denominator(const Node& node, const Users& users) {
  const auto divides = [&](const Node* user) { return user->op == Prim::div && user->operands[1] == &node; };
  return node.op == Prim::add && std::ranges::count(node.operands, 1.0, &Node::number) == 1 &&
         std::ranges::all_of(users.at(&node), divides);
}

}  // namespace

int approximate_activations(Graph& graph) {
  const Users users = users_of(graph);
  std::unordered_set<const Node*> rough;
  std::unordered_set<const Node*> chosen;
  for (const auto& node : graph.nodes) {
    const bool passes_on = node->is(Family::elementwise) || node->is(Family::view) || node->op == Prim::slice_scatter ||
                           node->op == Prim::convolution;
    // After a `where`, some elements may be exact.
    if ((node->op == Prim::packed_matmul && node->cell_size() > 0) ||
        (passes_on && node->op != Prim::where && node->type.dtype != DType::boolean &&
         std::ranges::any_of(node->operands, [&](const Node* operand) { return rough.contains(operand); })))
      rough.insert(node.get());
    if (!rough.contains(node.get()) || node->type.dtype != DType::f32) continue;
    const auto in_denominator = [&](const Node* user) { return is_denominator(*user, users); };
    if (node->op == Prim::gelu ||
        (node->op == Prim::exp && std::ranges::all_of(users.at(node.get()), in_denominator)) ||
        (node->op == Prim::div && std::isnormal(static_cast<float>(1 / node->operands[1]->number().value_or(0)))))
      chosen.insert(node.get());
  }
  return rewrite(graph, [&](Node& node) -> Node* {
    if (!chosen.contains(&node)) return nullptr;
    if (node.op != Prim::div) return graph.add(Prim::approximate, node.operands, {std::string(node.traits().name)});
    return graph.add(Prim::mul, {node.operands[0], graph.full(node.type, 1 / node.operands[1]->number().value_or(1))});
  });
}

}  // namespace fusee
