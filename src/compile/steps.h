#pragma once

#include <unordered_set>

#include "compile/planning.h"
#include "graph/graph.h"
#include "kernel/fusion/group.h"
#include "kernel/fusion/row_fusion.h"
#include "runtime/program.h"

namespace fusee {

/// The part of a program that is the same for every device: a buffer for each stored node, and the call-outs.
class StepPlanner {
 public:
  /// What one kernel does.
  struct Work {
    const Node* node = nullptr;
    kernel::Group group;
    /// Of the group's graph.
    std::string text;
    /// Those of its inputs, and then those of its outputs that are no updates.
    std::vector<BufferId> buffers;
    std::vector<BufferId> written;
  };

  StepPlanner(const Graph& graph, std::unordered_set<const Node*> stored, const Planning& planning);

  /// Goes through the stored nodes in order, and has `compute` add the steps for each kernel.
  void plan(FunctionRef<void(Work)> compute);

  BufferId buffer_of(const Node* node) const;
  BufferId add_temporary(const Sym& bytes);
  /// Whether no step writes a stored node's buffer.
  bool is_settled(const Node* node) const;

  Program program;

 private:
  BufferView view_of(const Node* node) const;
  void add(const Node& node, FunctionRef<void(Work)> compute);
  kernel::FusedOutputs roots_of(const Node& node) const;
  kernel::Group group_for(const Node& node) const;
  Work work_for(const Node& node) const;
  void add_input(const Node& node, bool is_written);
  /// Writes a wide concat into the storage of `root`, which is the concat or its copy.
  void add_parts(const Node& root, const Node& concat, FunctionRef<void(Work)> compute);
  void add_transfer(const Node& node);
  void add_output(const Node* node);
  void plan_excerpt(Excerpt& excerpt, FunctionRef<void(Work)> compute);

  const Graph& graph_;
  const Planning planning_;
  std::unordered_set<const Node*> stored_;
  /// For each output of a fused kernel.
  std::unordered_map<const Node*, kernel::FusedOutputs> fused_;
  std::unordered_map<const Node*, BufferId> buffers_;
  std::unordered_map<const Node*, size_t> call_steps_;
  /// The number of each collective.
  std::unordered_map<const Node*, int> transfers_;
  std::unordered_set<const Node*> written_;
};

/// Adds the node's operator and line to any error.
void with_origin(const Node& node, FunctionRef<void()> work);

/// What the kernel of a node reports, if `may_fault` holds for it or for the check of a scatter's indices.
Fault fault_of(const Node& node);

}  // namespace fusee
