#pragma once

#include "graph/pattern.h"

namespace fusee {

/// The mean of `values`, as a reduction or as a sum over its count.
Pattern mean_of(const Pattern& values);

/// The dimensions of a node that `mean_of` matched.
Dims averaged_dims(const Node& mean);

/// Matches `[weight *] value / sqrt(mean(a * b) + eps)`, with the division spelled in any of its usual ways.
/// The three values are patterns of their own, since a model may compute the same thing three times.
struct DivisionByRoot {
  DivisionByRoot(const Pattern& value, const Pattern& a, const Pattern& b);

  /// What the match amounts to, given that `norm` of `x` is the division.
  Node* replacement(Graph& graph, const Match& match, Prim norm, Node* x) const;

  Pattern weight;
  Pattern eps = any_number();
  Pattern mean_square;
  Pattern whole;
};

}  // namespace fusee
