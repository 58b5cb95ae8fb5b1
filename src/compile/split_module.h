#pragma once

#include "graph/graph.h"
#include "runtime/module.h"

namespace fusee {

bool has_control_flow(const Graph& graph);

struct SplitModule {
  /// It has no parts yet. Each call step has a graph of its own, and its `part` is that graph's number.
  Module module;
  std::vector<Graph> graphs;
  /// How many of the sizes the caller gives.
  int given_sizes = 0;
};

/// Cuts a graph at its control primitives, into graphs that have none and the steps that join them.
SplitModule split_module(const Graph& graph);

}  // namespace fusee
