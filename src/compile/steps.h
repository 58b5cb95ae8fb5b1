#pragma once

#include "graph/graph.h"
#include "kernel/ir.h"
#include "kernel/target.h"
#include "runtime/program.h"

namespace fusee {

/// A program that still lacks its code and its memory plan.
struct Blueprint {
  Program program;
  /// The kernels, as the steps number them, and then the functions that they call.
  std::vector<kernel::Function> functions;
  size_t kernel_count = 0;
};

/// Gives each stored node a buffer and a step. Identical kernels are generated once.
Blueprint plan_steps(const Graph& graph, const kernel::Target& target);

}  // namespace fusee
