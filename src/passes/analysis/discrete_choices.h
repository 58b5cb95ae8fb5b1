#pragma once

#include <unordered_set>

#include "core/function_ref.h"
#include "graph/graph.h"

namespace fusee {

/// The layers whose results are the scores of a discrete choice, such as a router before its top-k. `is_layer` tells
/// the products that have weights.
std::unordered_set<const Node*> layers_before_choices(const Graph& graph, FunctionRef<bool(const Node&)> is_layer);

}  // namespace fusee
