#pragma once

#include "graph/graph.h"
#include "runtime/program.h"

namespace fusee {

/// A matmul and some of what follows it, as one call of a library.
struct MatmulForm {
  /// All but its buffers.
  MatmulStep step;
  /// The values that have to lie in memory. There may be no bias.
  const Node* left = nullptr;
  const Node* right = nullptr;
  const Node* bias = nullptr;
  std::vector<const Node*> scales;
  const Node* result = nullptr;
  /// What it assumes of the sizes.
  std::vector<Guard> guards;
};

/// The form that takes in most, and still rounds where the graph does. Empty unless both operands are strided matrices.
std::optional<MatmulForm> longest_form(const Node& matmul, const Users& users);

}  // namespace fusee
