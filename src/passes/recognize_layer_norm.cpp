#include "passes/recognize_layer_norm.h"

#include "passes/normalization_patterns.h"

namespace fusee {

int recognize_layer_norm(Graph& graph) {
  const Pattern x;
  const Pattern means[] = {mean_of(x), mean_of(x), mean_of(x)};
  const auto centered = [&](const Pattern& mean) { return x - Pattern(Prim::expand, {mean}); };
  const DivisionByRoot division(centered(means[0]), centered(means[1]), centered(means[2]));
  const auto replace = [&](const Match& m) -> Node* {
    for (const Pattern& mean : means)
      if (averaged_dims(*m[mean]) != averaged_dims(*m[division.mean_square])) return nullptr;
    return division.replacement(graph, m, Prim::layer_norm, m[x]);
  };
  return apply_rules(graph, {rule(division.whole, replace)});
}

}  // namespace fusee
