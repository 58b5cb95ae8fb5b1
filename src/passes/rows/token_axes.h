#pragma once

#include <unordered_set>

#include "passes/rows/masks.h"

namespace fusee {

/// The values of a graph that have a row for each token of one padded batch.
struct TokenAxes {
  Sym sequences;
  Sym tokens;
  /// The attentions whose keys are those tokens and whose masks can hide some, each with its axis of sequences.
  std::unordered_map<const Node*, std::optional<Axis>> attentions;
  std::unordered_map<const Node*, Axes> axes;
  /// Those that follow from an attention's result.
  std::unordered_set<const Node*> contextual;

  const Axes* find(const Node* node) const { return axes.contains(node) ? &axes.at(node) : nullptr; }
  /// The axes of an attention's operand or result, whose tokens are at `dim`.
  Axes of_attention(const Node& attention, int dim) const { return {attentions.at(&attention), Axis{dim, 1, tokens}}; }
  /// Whether a node is one of the attentions, and projects its queries and its keys from one value.
  bool attends_to_own_tokens(const Node& node) const;
};

/// Follows the keys of masked attentions backwards, and then all that was found forwards, through row-wise operations.
/// It gives one entry for each size of batch, as a model with two towers has.
std::vector<TokenAxes> find_token_axes(const Graph& graph, const Masks& masks);

/// Why that finds no batch although a self-attention has a mask. Empty if none has.
std::string why_no_batch(const Graph& graph, const Masks& masks);

}  // namespace fusee
