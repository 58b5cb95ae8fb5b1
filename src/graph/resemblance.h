#pragma once

#include "graph/graph.h"

namespace fusee {

/// For each input of an example, the nodes that it may stand for, the likeliest first.
using Candidates = std::vector<std::vector<const Node*>>;

/// The ways in which `node` is computed like `example` is from `inputs`, if views, casts and attributes are ignored, as
/// these vary with sizes and dtypes. Each is only a lead: trace the example again on the candidates, and compare.
std::vector<Candidates> resemblances(const Node* example, const std::vector<Node*>& inputs, const Node* node);

/// Whether two nodes of one graph are the same operations on the same values, up to the order of commuting operands.
bool same_computation(const Node* a, const Node* b);

/// The value that a chain of views and casts starts from.
const Node* underlying(const Node* node);

}  // namespace fusee
