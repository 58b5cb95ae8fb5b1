#pragma once

#include <map>

#include "core/function_ref.h"
#include "graph/graph.h"

namespace fusee {

/// Adds the copies that give a kernel an operand in the order in which it reads it. It is for use within a rewrite, on
/// nodes that have their layouts, and tells `on_added` of each new node, which has to give it one.
class TransposingCopies {
 public:
  TransposingCopies(Graph& graph, FunctionRef<void(Node&)> on_added);

  /// Readers that want the same order share a copy.
  Node* in_order(Node* value, const Dims& order);

  /// The same views on a copy of what `operand` views, or else `operand`, if neighbours along `dim` are so in memory
  /// too. Padding stays outside the copy, unless `copies_padding`.
  Node* contiguous_along(Node* operand, int dim, bool copies_padding = false);

 private:
  Graph& graph_;
  FunctionRef<void(Node&)> on_added_;
  /// Where values are overwritten, a rewrite may be undone, and its copies with it.
  const bool shares_copies_;
  std::map<std::pair<const Node*, Dims>, Node*> copies_;
};

}  // namespace fusee
