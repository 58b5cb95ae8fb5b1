// A choice turns floats into positions or truth values, so that a small error in its scores can change a result
// entirely. This finds the choices, and walks back from each to the nearest layers. Layers further back make features
// that the rest of the model reads too, and so at a residual connection the walk follows only the branch.

#include "passes/analysis/discrete_choices.h"

#include <algorithm>
#include <cmath>

#include "graph/resemblance.h"

namespace fusee {
namespace {

using Nodes = std::unordered_set<const Node*>;

/// Tests for NaN and infinity guard against overflow, and rounding a weight does not change their answers.
bool tests_finiteness(const Node& comparison) {
  return comparison.operands[0] == comparison.operands[1] ||
         std::ranges::any_of(comparison.operands, [](const Node* operand) {
           return !std::isfinite(underlying(operand)->number().value_or(0));
         });
}

/// Whether each element of a node comes from a different element of its operands.
bool keeps_elements_apart(const Node& node) {
  return node.is(Family::elementwise) || node.op == Prim::reshape || node.op == Prim::permute || node.op == Prim::slice;
}

class Choices {
 public:
  Choices(const Graph& graph, FunctionRef<bool(const Node&)> is_layer)
      : graph_(graph), is_layer_(is_layer), users_(users_of(graph)) {
    for (const auto& node : graph.nodes) positions_.emplace(node.get(), positions_.size());
  }

  Nodes layers() const {
    std::vector<const Node*> pending;
    for (const auto& node : graph_.nodes)
      if (is_choice(*node)) pending.insert(pending.end(), node->operands.begin(), node->operands.end());
    Nodes visited;
    Nodes found;
    while (!pending.empty()) {
      const Node* node = pending.back();
      pending.pop_back();
      if (!visited.insert(node).second) continue;
      if (is_layer_(*node)) {
        found.insert(node);
      } else if (const Node* branch = residual_branch(*node)) {
        pending.push_back(branch);
      } else {
        // Integers and masks come from earlier choices, which have walks of their own.
        for (const Node* operand : node->operands)
          if (is_float(operand->type.dtype) || operand->op == Prim::call_out) pending.push_back(operand);
      }
    }
    return found;
  }

 private:
  bool is_choice(const Node& node) const {
    if (node.operands.empty() || !is_float(node.operands[0]->type.dtype)) return false;
    if (node.op == Prim::reduce) return node.kind().starts_with("arg");
    // Narrower integers are quantised activations, not positions.
    if (node.op == Prim::cast) return node.type.dtype == DType::i32 || node.type.dtype == DType::i64;
    if (node.traits().domain == Domain::comparison) return !tests_finiteness(node) && !is_activation(node);
    return node.op == Prim::argsort || node.op == Prim::top_k;
  }

  /// Whether a mask only picks among functions of the element that it tested, as in `where(x > 0, x, x / 10)`.
  bool is_activation(const Node& comparison) const {
    Nodes tested;
    for (const Node* operand : comparison.operands) {
      // A computed threshold, such as the row's largest, has the elements compete with each other.
      if (operand->op == Prim::expand && !underlying(operand)->is(Family::source)) return false;
      collect_sources(operand, tested);
    }
    Nodes masks{&comparison};
    for (std::vector<const Node*> pending{&comparison}; !pending.empty();) {
      const Node* mask = pending.back();
      pending.pop_back();
      if (std::ranges::count(graph_.outputs, mask) > 0) return false;
      for (const Node* user : users_.at(mask)) {
        if (!keeps_elements_apart(*user)) return false;
        Nodes sources;
        collect_sources(user, sources);
        const bool reads_tested = std::ranges::any_of(sources, [&](const Node* it) { return tested.contains(it); });
        if (!reads_tested && masks.insert(user).second) pending.push_back(user);
      }
    }
    return true;
  }

  /// Adds the floats that `node` is an elementwise function of, other than by way of a mask. Broadcast values, such as
  /// thresholds, do not count.
  static void collect_sources(const Node* node, Nodes& sources) {
    // A long chain of elementwise work must not make the search quadratic.
    constexpr size_t most_sources = 64;
    if (!is_float(node->type.dtype) || node->op == Prim::full || node->op == Prim::expand) return;
    if (sources.size() >= most_sources || !sources.insert(node).second || !keeps_elements_apart(*node)) return;
    for (const Node* operand : node->operands) collect_sources(operand, sources);
  }

  /// `f(x)` if a node is `x + f(x)` with a layer in `f`, and else null.
  const Node* residual_branch(const Node& node) const {
    if (node.op != Prim::add) return nullptr;
    const Node* first = underlying(node.operands[0]);
    const Node* second = underlying(node.operands[1]);
    if (positions_.at(first) > positions_.at(second)) std::swap(first, second);
    // A bias, a mask or a number, from which the search would cross the whole graph.
    if (first->is(Family::source) && (first->op != Prim::input || first->sizes() != node.sizes())) return nullptr;
    // The second set is for the paths that have passed a layer.
    Nodes visited[2];
    for (std::vector<std::pair<const Node*, bool>> pending{{second, false}}; !pending.empty();) {
      const auto [link, has_layer] = pending.back();
      pending.pop_back();
      if (link == first && has_layer) return second;
      if (positions_.at(link) <= positions_.at(first) || !visited[has_layer ? 1 : 0].insert(link).second) continue;
      for (const Node* operand : link->operands) pending.emplace_back(operand, has_layer || is_layer_(*link));
    }
    return nullptr;
  }

  const Graph& graph_;
  FunctionRef<bool(const Node&)> is_layer_;
  const Users users_;
  std::unordered_map<const Node*, size_t> positions_;
};

}  // namespace

Nodes layers_before_choices(const Graph& graph, FunctionRef<bool(const Node&)> is_layer) {
  return Choices(graph, is_layer).layers();
}

}  // namespace fusee
