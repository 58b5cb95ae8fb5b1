#include "passes/recognize/recognize_gelu.h"

#include <cmath>
#include <numbers>

#include "graph/pattern.h"

namespace fusee {

int recognize_gelu(Graph& graph) {
  const Pattern x;
  const auto half_x_times = [&](const Pattern& gate) {
    return either({product(0.5, x, gate), x * gate / 2.0, x / 2.0 * gate, x * (gate / 2.0)});
  };
  const auto gelu = [&](bool use_tanh) {
    return [&, use_tanh](const Match& m) { return graph.add(Prim::gelu, {m[x]}, {use_tanh}); };
  };

  constexpr double sqrt2 = std::numbers::sqrt2;
  const Pattern by_erf(Prim::erf, {either({x / sqrt2, x * (1 / sqrt2)})});

  constexpr double c = 0.044715;
  const double scale = std::sqrt(2 / std::numbers::pi);
  const Pattern cubic = either({product(c, x, x) * x, c * product(x, x, x), c * x * (x * x)});
  const Pattern by_tanh(Prim::tanh, {either({scale * (x + cubic), product(scale, x, 1.0 + product(c, x, x))})});

  return apply_rules(graph,
                     {rule(half_x_times(1.0 + by_erf), gelu(false)), rule(half_x_times(1.0 + by_tanh), gelu(true))});
}

}  // namespace fusee
