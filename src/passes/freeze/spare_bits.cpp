#include "passes/freeze/spare_bits.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "graph/groups.h"
#include "passes/freeze/cell_layout.h"

namespace fusee {
namespace {

constexpr int most_bits = 6;
/// Beyond their 4 bits, weights may take half a bit on average, of which their scales take some.
constexpr double extra_bits = 0.5;
constexpr double scale_bits = 16;
/// A bit halves the error, and so leaves a quarter of the harm.
constexpr double gain_of_a_bit = 4;

/// How much more than the usual weight one harms the results, as measured on a language model. Attention exponentiates
/// the errors of its queries and keys, and no later layer makes up for those of the last two. Among equals, the
/// earliest gains most.
constexpr double harm_before_attention = 2;
constexpr double harm_at_the_end = 8;
constexpr size_t layers_at_the_end = 2;

/// Layers that share their activations.
struct Bundle {
  std::vector<NarrowLayer*> members;
  int64_t weights = 0;
  /// At its present bits. Without any, it gets no more.
  double harm_per_weight = 0;

  int bits() const { return members[0]->bits; }
};

std::vector<Bundle> find_bundles(std::vector<NarrowLayer>& layers) {
  std::vector<Bundle> bundles;
  std::unordered_map<const Node*, size_t> numbers;
  for (NarrowLayer& layer : layers) {
    if (layer.bits == most_bits) continue;
    const size_t number = numbers.try_emplace(layer.matmul->operands[0], bundles.size()).first->second;
    if (number == bundles.size()) bundles.emplace_back();
    bundles[number].members.push_back(&layer);
    bundles[number].weights += product(layer.weights->sizes()).constant();
  }
  return bundles;
}

/// The values that reach attention without passing through another product.
std::unordered_set<const Node*> before_attention(const Graph& graph, const FrozenInputs& frozen) {
  const auto is_activation = [&](const Node* factor) { return !frozen.is_source_of(factor); };
  std::unordered_set<const Node*> found;
  for (const auto& node : std::views::reverse(graph.nodes)) {
    const bool is_matmul = multiplies_matrices(*node);
    const bool attends =
        node->op == Prim::attention || (is_matmul && std::ranges::all_of(node->operands, is_activation));
    if (attends || (!is_matmul && found.contains(node.get())))
      found.insert(node->operands.begin(), node->operands.end());
  }
  return found;
}

void guess_harm(std::vector<Bundle>& bundles, const Graph& graph, const FrozenInputs& frozen) {
  const std::unordered_set<const Node*> attended = before_attention(graph, frozen);
  for (Bundle& bundle : bundles)
    bundle.harm_per_weight = attended.contains(bundle.members[0]->matmul) ? harm_before_attention : 1;
  for (Bundle& bundle : std::span(bundles).last(std::min(layers_at_the_end, bundles.size())))
    bundle.harm_per_weight = harm_at_the_end;
}

/// Returns false if calibration has measured none.
bool look_up_harm(std::vector<Bundle>& bundles, const Freezing& freezing, const FrozenInputs& frozen) {
  bool is_measured = false;
  for (Bundle& bundle : bundles) {
    const auto found = freezing.calibrated.find(frozen.largest_source_of(bundle.members[0]->weights));
    if (found == freezing.calibrated.end() || !found->second.harm) continue;
    bundle.harm_per_weight = *found->second.harm / static_cast<double>(bundle.weights);
    is_measured = true;
  }
  return is_measured;
}

}  // namespace

void spend_spare_bits(std::vector<NarrowLayer>& layers, const Graph& graph, const Freezing& freezing,
                      const FrozenInputs& frozen) {
  std::vector<Bundle> bundles = find_bundles(layers);
  if (!look_up_harm(bundles, freezing, frozen)) guess_harm(bundles, graph, frozen);
  int64_t spare = 0;
  for (const NarrowLayer& layer : layers) {
    const int cell = choose_cells(*layer.matmul->operands[0], weight_format("int4"), {}, false).cell;
    const auto weights = static_cast<double>(product(layer.weights->sizes()).constant());
    spare += static_cast<int64_t>(weights * (extra_bits - scale_bits / cell));
  }
  const auto gain = [&](const Bundle& bundle) {
    return bundle.weights <= spare && bundle.bits() < most_bits ? bundle.harm_per_weight : 0;
  };
  while (!bundles.empty()) {
    Bundle& best = *std::ranges::max_element(bundles, {}, gain);
    if (gain(best) <= 0) return;
    for (NarrowLayer* member : best.members) ++member->bits;
    spare -= best.weights;
    best.harm_per_weight /= gain_of_a_bit;
  }
}

}  // namespace fusee
