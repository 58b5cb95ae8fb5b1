#pragma once

#include <unordered_set>

#include "graph/graph.h"
#include "runtime/program.h"

namespace fusee {

/// The part of a program that is the same for every device: a buffer for each stored node, and the call-outs.
class StepPlanner {
 public:
  StepPlanner(const Graph& graph, std::unordered_set<const Node*> stored) : graph(graph), stored(std::move(stored)) {}

  /// Goes through the stored nodes in order, and has `compute` add the steps for each that needs a kernel.
  void plan(FunctionRef<void(const Node&)> compute);

  BufferId buffer_of(const Node* node) const;
  /// The buffers of a kernel that reads `sources` and stores `root`.
  std::vector<BufferId> buffers_for(const std::vector<const Node*>& sources, const Node& root) const;
  BufferId add_temporary(const Sym& bytes);
  /// Whether no step writes a stored node's buffer.
  bool is_settled(const Node* node) const;

  const Graph& graph;
  const std::unordered_set<const Node*> stored;
  Program program;

 private:
  BufferView view_of(const Node* node) const;
  void add(const Node& node, FunctionRef<void(const Node&)> compute);

  std::unordered_map<const Node*, BufferId> buffers_;
  std::unordered_map<const Node*, size_t> call_steps_;
  std::unordered_set<const Node*> written_;
};

/// Adds the node's operator and line to any error.
void with_origin(const Node& node, FunctionRef<void()> work);

/// What a node for which `may_fault` holds reports.
Fault fault_of(const Node& node);

}  // namespace fusee
