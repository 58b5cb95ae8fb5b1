#pragma once

#include "graph/pattern.h"

namespace fusee {

/// The mean of `values`, as a reduction or as a sum over its count.
Pattern mean_of(const Pattern& values);

/// The dimensions of a node that `mean_of` matched.
Dims averaged_dims(const Node& mean);

/// A statistic, repeated for each element.
Pattern spread(const Pattern& statistic);
/// Whether a node that `spread` matched gives each element the statistic of its own row, that is, of this mean's.
bool spreads_back(const Node& expand, const Node& mean);

/// Matches `[weight *] value / sqrt(mean(a * b) + eps)`, with the division spelled in any of its usual ways.
/// The three values are patterns of their own, since a model may compute the same thing three times.
struct DivisionByRoot {
  DivisionByRoot(const Pattern& value, const Pattern& a, const Pattern& b);

  /// What the match amounts to, given that `norm` of `x` is the division. Null if the rows are mixed up.
  Node* replacement(Graph& graph, const Match& match, Prim norm, Node* x) const;

  Pattern weight;
  Pattern eps = any_number();
  Pattern mean_square;
  /// A match has one of these two.
  Pattern divisor;
  Pattern factor;
  Pattern whole;
};

}  // namespace fusee
