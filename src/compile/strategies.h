#pragma once

#include <map>

#include "compile/cost_model.h"

namespace fusee {

/// One way for the ranks to share a graph's work. Which is best depends on the sizes and the link, so each call
/// chooses.
struct Strategy {
  /// How many rewrites each pass made to get here.
  std::map<std::string, int> rewrites;
  Graph graph;
  CostModel costs;
};

/// The group that most of a graph's collectives run on, whose are the ones that strategies rewrite.
std::optional<ProcessGroup> main_group(const Graph& graph);

/// The simplest first; none for a graph without collectives. `passes` may rule out or force `sequence_parallel` and
/// `collective_fusion`.
std::vector<Strategy> strategies_for(const Graph& graph, const std::map<std::string, bool>& passes);

}  // namespace fusee
