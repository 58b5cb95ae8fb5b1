#include "passes/recognize/recognize_layer_norm.h"

#include "passes/recognize/normalization_patterns.h"

namespace fusee {

int recognize_layer_norm(Graph& graph) {
  const Pattern x;
  const Pattern means[] = {mean_of(x), mean_of(x), mean_of(x)};
  const Pattern centers[] = {spread(means[0]), spread(means[1]), spread(means[2])};
  const DivisionByRoot division(x - centers[0], x - centers[1], x - centers[2]);
  const auto replace = [&](const Match& m) -> Node* {
    for (size_t i = 0; i < std::size(means); ++i) {
      const Node& mean = *m[means[i]];
      if (averaged_dims(mean) != averaged_dims(*m[division.mean_square]) || !spreads_back(*m[centers[i]], mean))
        return nullptr;
    }
    return division.replacement(graph, m, Prim::layer_norm, m[x]);
  };
  return apply_rules(graph, {rule(division.whole, replace)});
}

}  // namespace fusee
