#pragma once

#include "graph/graph.h"

namespace fusee {

/// For a graph of fixed sizes whose outputs all have the same first dimension, one that gives `s1` positions of that
/// dimension from `s0` on. It has the same inputs, and computes only the part of each value that those positions need.
Graph slice_recipe(const Graph& recipe, int64_t usual_count);

}  // namespace fusee
