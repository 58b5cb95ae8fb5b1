#pragma once

#include <map>
#include <unordered_set>

#include "dispatch/value.h"
#include "passes/rows/axes.h"

namespace fusee {

/// Works out from a graph's masks, as bool tensors, which rows they let through.
///
/// It computes on copies of the masks' nodes. The results are needed by an earlier part of the module than the masks
/// are, and a value that two parts share is stored whole, in an order that suits neither.
class Masks {
 public:
  explicit Masks(Graph& graph);

  /// Whether a value can be computed before the model's layers: no product and no call-out lies before it.
  bool is_early(const Node* node) const { return !late_.contains(node); }
  bool depends_on_input(const Node* node) const { return from_inputs_.contains(node); }
  /// Whether an attention's mask hides keys by the call's data, in a way that is known early.
  bool hides_keys(const Node& attention) const;
  /// Whether scores, or a bias for them, have a part that follows early from the call's data.
  bool is_masked(const Node* scores) const;

  // The rest need a TraceScope.

  /// A copy of an early value.
  Tensor copy_of(Node* node);
  /// Whether a bool tensor is true anywhere in each row, as a matrix of sequences and tokens.
  static Tensor any_in_row(const Tensor& flags, const Axes& axes);

  /// Each is a matrix of sequences and tokens.
  struct Sight {
    /// The keys that some query sees.
    Tensor keys;
    /// The queries that see no key clearly, and so spread their weight over hidden ones too.
    Tensor groping_queries;
    /// The queries whose result is NaN, since they see nothing at all.
    Tensor blind_queries;
  };

  Sight sight_of(const Node& attention, const std::optional<Axis>& sequence);

 private:
  /// Whether a gather picks from a learned value, which may have a mask added to it, by indices that are early.
  bool takes_learned_rows(const Node& node) const;
  /// The early values from which a mask gets its entries that may be far below zero. Empty if some are not early.
  std::optional<std::vector<const Node*>> sources_of(const Node* mask) const;
  Tensor is_above(Node* mask, double bound);
  Tensor is_above(const Node& attention, double bound);

  Graph& graph_;
  std::unordered_set<const Node*> late_;
  /// Floats that come from a product or out of a table, as relative positions' biases do.
  std::unordered_set<const Node*> learned_;
  std::unordered_set<const Node*> from_inputs_;
  std::unordered_map<const Node*, Node*> copies_;
};

/// Moves the nodes from `first` on to follow the inputs. They depend on nothing else, as those that `Masks` adds do.
void move_to_front(Graph& graph, size_t first);

}  // namespace fusee
