#pragma once

#include <functional>

#include "dispatch/value.h"
#include "passes/rows/axes.h"

namespace fusee {

/// Some of a batch's rows, as a new batch of `sequences` times `tokens`.
struct Selection {
  Sym sequences = 1;
  Sym tokens;
  /// For each new row, the sequence that it comes from, or null if the sequences stay as they are.
  Node* sequence_of = nullptr;
  /// For each new row, its position in that sequence. If null, the positions are a slice.
  Node* position_of = nullptr;
  Sym start = 0;
  Sym step = 1;
};

/// Builds the values that hold only a selection's rows. Its functions need a TraceScope.
class RowSelector {
 public:
  /// `is_replayed` says which operations should be done again, on selected operands. Of all other values, the rows are
  /// taken out of the whole.
  RowSelector(Graph& graph, Selection selection, std::function<bool(const Node&, const Axes&)> is_replayed)
      : graph_(graph), selection_(std::move(selection)), is_replayed_(std::move(is_replayed)) {}

  /// Call it for the replayed nodes in the graph's order, which keeps the recursion shallow.
  Node* select(Node* node, const Axes& axes);
  /// For a node whose selected form the caller has built.
  void set(const Node* node, const Axes& axes, Node* selected) { known_[node].emplace_back(axes, selected); }
  Shape selected_sizes(const Node& node, const Axes& axes) const {
    return resized(node.sizes(), axes, selection_.sequences, selection_.tokens);
  }

 private:
  Node* build(Node& node, const Axes& axes);
  Node* replay(const Node& node, const Axes& axes);
  Node* take(Node* node, const Axes& axes);
  Node* take_and_expand(const Node& expand, const Axes& axes);

  Graph& graph_;
  Selection selection_;
  std::function<bool(const Node&, const Axes&)> is_replayed_;
  std::unordered_map<const Node*, std::vector<std::pair<Axes, Node*>>> known_;
};

/// A matrix with an entry for each row, repeated along the other dimensions of `split`.
Tensor spread(const Tensor& by_row, const SplitShape& split);

/// The causal rule of an attention, as a bool mask. This and the next need a TraceScope.
Tensor is_past(const Node& attention);
/// The same attention with that rule in its mask, so that its queries may be any rows. Its fill is minus infinity.
Node* with_causal_rule_in_mask(Graph& graph, const Node& attention);

/// Whether a value is computed after an update. New readers of what that overwrites could then come too late.
bool computes_after_updates(const Graph& graph);

}  // namespace fusee
