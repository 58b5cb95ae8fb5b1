#pragma once

#include "graph/graph.h"

namespace fusee {

/// Gives a matmul or an attention its operands in half precision, if all were only widened from it. The values stay
/// the same, and a GPU can then use its tensor cores.
int narrow_products(Graph& graph);

/// For a CPU: gives matmuls each factor that was widened from half precision or fp8 as it was before.
int narrow_factors(Graph& graph);
/// Stores in bf16 what only a packed matmul reads, which would round it anyway.
int narrow_activations(Graph& graph);

/// Whether a node is an attention with so many queries for its keys that copying those, for products in bf16, pays.
bool attends_in_bulk(const Node& node);

}  // namespace fusee
