#pragma once

#include <map>
#include <unordered_set>

#include "core/function_ref.h"
#include "dispatch/value.h"
#include "graph/graph.h"

namespace fusee {

/// A graph's inputs that keep their values, and the new ones that are worked out from them once.
class FrozenInputs {
 public:
  FrozenInputs(Graph& graph, const std::vector<size_t>& positions);

  /// Whether a node is a fixed view of one, in f32 or half precision. It may be null.
  bool holds(const Node* node) const;
  /// Whether a node is any view or cast of one.
  bool is_source_of(const Node* node) const;
  size_t position_of(const Node* input) const;
  /// Adds inputs for what `make` gives from these frozen values, unless the graph has them already. It moves nodes,
  /// so it is not for use within a rewrite.
  Tensors add_packing(const std::vector<const Node*>& values, FunctionRef<Tensors(const Tensors&)> make);
  void empty_unread_sources();

 private:
  Graph& graph_;
  std::vector<Node*> inputs_;
  std::unordered_set<const Node*> frozen_;
  std::map<std::pair<std::vector<size_t>, std::string>, Tensors> made_;
};

}  // namespace fusee
