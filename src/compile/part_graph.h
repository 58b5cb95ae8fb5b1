#pragma once

#include <set>

#include "graph/graph.h"

namespace fusee {

/// The ids of the sizes in a node's type and attributes.
std::set<int> sizes_used_by(const Node& node);
/// Whether it keeps its strides between two parts, as the host needs. Other values are row-major there.
bool has_own_strides(const Node& node);

/// Copies some of a graph's nodes into a graph of their own. Its sizes are numbered anew, so that the parts of like
/// layers come out the same.
class PartGraph {
 public:
  /// `nodes` are all that will be added. `lowest` has the least value of each of the whole graph's sizes.
  PartGraph(const Graph& whole, const std::vector<const Node*>& nodes, const std::vector<int64_t>& lowest);

  /// For one of the whole graph's inputs, or a value that an earlier part has stored.
  void add_input(const Node& node);
  void add(const Node& node);
  /// For one of the whole graph's outputs.
  void add_output(const Node& node) { graph_.outputs.push_back(copies_.at(&node)); }
  /// Adds an output with the node's value, row-major.
  void add_copy(const Node& node);
  /// Adds an output with the operands of these `read` nodes.
  void add_numbers(const std::vector<const Node*>& reads);

  /// For each of its sizes, that of the whole graph.
  const std::vector<int>& size_ids() const { return size_ids_; }
  Graph finish() { return std::move(graph_); }

 private:
  Sym renumbered(const Sym& size) const;
  Node& add_like(const Node& node);

  Graph graph_;
  int input_count_ = 0;
  std::vector<int> size_ids_;
  std::unordered_map<const Node*, Node*> copies_;
};

}  // namespace fusee
