#include "compile/strategies.h"

#include <algorithm>

#include "graph/specialize.h"
#include "passes/collective_fusion.h"
#include "passes/lower/lower_repack.h"
#include "passes/overlap_collectives.h"
#include "passes/sequence_parallel.h"
#include "passes/simplify/merge_duplicates.h"
#include "passes/simplify/remove_dead_code.h"
#include "passes/simplify/remove_noops.h"

namespace fusee {
namespace {

Graph copy_of(const Graph& graph) { return specialize(graph, {}); }

void tidy(Graph& graph) {
  for (const auto pass : {lower_repack, remove_dead_code, remove_noops, merge_duplicates, remove_dead_code})
    pass(graph);
}

CostModel cost_model_of(Graph tidied) {
  overlap_collectives(tidied);
  return CostModel(tidied);
}

}  // namespace

std::optional<ProcessGroup> main_group(const Graph& graph) {
  std::map<std::string, int> counts;
  std::optional<ProcessGroup> main;
  for (const auto& node : graph.nodes) {
    if (node->op != Prim::collective) continue;
    const ProcessGroup group = collective_of(*node).group;
    const int count = ++counts[group.name];
    if (!main || count > counts[main->name]) main = group;
  }
  return main;
}

std::vector<Strategy> strategies_for(const Graph& graph, const std::map<std::string, bool>& passes) {
  const std::optional<ProcessGroup> group = main_group(graph);
  if (!group) return {};
  Graph tidied = copy_of(graph);
  tidy(tidied);
  std::vector<Strategy> strategies;
  strategies.push_back({{}, copy_of(graph), cost_model_of(copy_of(tidied))});
  if (group->ranks == 1) return strategies;

  for (const auto& [name, pass] :
       {std::pair("sequence_parallel", &sequence_parallel), std::pair("collective_fusion", &collective_fusion)}) {
    const auto wish = passes.find(name);
    if (wish != passes.end() && !wish->second) continue;
    std::vector<Strategy> longer;
    for (Strategy& base : strategies) {
      Graph rewritten = copy_of(base.rewrites.empty() ? tidied : base.graph);
      std::map<std::string, int> rewrites = base.rewrites;
      const int count = rewrites[name] = pass(rewritten, *group);
      if (count == 0 || wish == passes.end()) longer.push_back(std::move(base));
      if (count == 0) continue;
      tidy(rewritten);
      CostModel costs = cost_model_of(copy_of(rewritten));
      longer.push_back({std::move(rewrites), std::move(rewritten), std::move(costs)});
    }
    strategies = std::move(longer);
  }
  return strategies;
}

}  // namespace fusee
