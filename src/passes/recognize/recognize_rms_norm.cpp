#include "passes/recognize/recognize_rms_norm.h"

#include "passes/analysis/liveness.h"
#include "passes/recognize/normalization_patterns.h"

namespace fusee {

int recognize_rms_norm(Graph& graph) {
  // What a recognised layer norm left behind would match too.
  const ReadCounts live = live_nodes(graph);
  const Pattern x;
  const DivisionByRoot division(x, x, x);
  const auto replace = [&](const Match& m) {
    return live.contains(m[division.whole]) ? division.replacement(graph, m, Prim::rms_norm, m[x]) : nullptr;
  };
  return apply_rules(graph, {rule(division.whole, replace)});
}

}  // namespace fusee
