#pragma once

#include <unordered_set>

#include "graph/graph.h"

namespace fusee::kernel {

/// Stored nodes that one kernel gives together, in the graph's order. It runs where the last one stands.
using FusedOutputs = std::vector<const Node*>;

/// Joins the kernels around a quantisation, or around a write to a cache, as far as they work row by row: a residual, a
/// norm, a scale, a rotary embedding. With `after_collectives`, so too around a norm of an all-reduce.
/// What only they read is taken out of `stored`.
std::vector<FusedOutputs> fuse_rows(const Graph& graph, std::unordered_set<const Node*>& stored,
                                    bool after_collectives);

}  // namespace fusee::kernel
