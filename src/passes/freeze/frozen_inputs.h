#pragma once

#include <map>
#include <unordered_map>

#include "core/function_ref.h"
#include "dispatch/value.h"
#include "graph/graph.h"

namespace fusee {

/// What a batched matmul repeats for each of its batch, if that is one matrix or row. Otherwise null.
const Node* repeated_value(const Node* node, int rank);

/// A graph's inputs that keep their values, what follows from them alone, and the new inputs that are worked out from
/// them once.
class FrozenInputs {
 public:
  FrozenInputs(Graph& graph, const std::vector<size_t>& positions);

  /// Whether a recipe can compute a node: it follows from frozen inputs and constants alone, at fixed sizes.
  bool determines(const Node* node) const;
  /// The same for weights that can be packed, which are in f32 or half precision. The node may be null.
  bool holds(const Node* node) const;
  /// Whether such weights are worked out from bytes, as those of a model that is quantised already are.
  bool are_quantized(const Node* weights) const;
  /// Whether a node is any view or cast of a value that they determine.
  bool is_source_of(const Node* node) const;
  /// The positions of the inputs that such a value follows from.
  std::vector<size_t> sources_of(const Node* node) const;
  size_t largest_source_of(const Node* node) const;

  /// Adds inputs for what `make` gives from these frozen values, unless the graph has them already. It moves nodes,
  /// so it is not for use within a rewrite.
  Tensors add_packing(const std::vector<const Node*>& values, FunctionRef<Tensors(const Tensors&)> make);
  void empty_unread_sources();

 private:
  struct Origin {
    /// How many operations lie between the node and its furthest source, or -1 if it varies.
    int depth = -1;
    bool has_weights = false;
  };

  Origin origin_of(const Node* node) const;

  Graph& graph_;
  std::vector<Node*> inputs_;
  std::unordered_map<const Node*, size_t> positions_;
  mutable std::unordered_map<const Node*, Origin> origins_;
  std::map<std::pair<std::vector<size_t>, std::string>, Tensors> made_;
};

}  // namespace fusee
