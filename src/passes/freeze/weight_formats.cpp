#include "passes/freeze/weight_formats.h"

#include <algorithm>
#include <ranges>

#include "graph/groups.h"
#include "graph/resemblance.h"
#include "graph/weight_format.h"
#include "passes/analysis/discrete_choices.h"
#include "passes/freeze/cell_layout.h"
#include "passes/freeze/spare_bits.h"

namespace fusee {
namespace {

/// A matrix with fewer elements takes less than 4 KiB, so rounding it gains nothing.
constexpr int64_t fewest_elements = 1024;
/// A last layer with so many more columns than depth gets 6 bits in place of 4. At 4 bits, a vocabulary's layer alone
/// would double what quantising adds to the perplexity.
constexpr int64_t wide_ratio = 4;

}  // namespace

const Node* packable_weights(const Node& node, const FrozenInputs& frozen) {
  if (!multiplies_matrices(node) || frozen.determines(&node)) return nullptr;
  const Node* weights = node.op == Prim::matmul ? repeated_value(node.operands[1], 2) : node.operands[1];
  return frozen.holds(weights) ? weights : nullptr;
}

bool multiplies_by_weights(const Node& node, const FrozenInputs& frozen) {
  return multiplies_matrices(node) &&
         std::ranges::any_of(node.operands, [&](const Node* factor) { return frozen.is_source_of(factor); });
}

std::string reason_to_keep_sources(const Freezing& freezing, const std::vector<size_t>& sources) {
  const auto any_among = [&](const std::vector<size_t>& inputs) {
    return std::ranges::find_first_of(sources, inputs) != sources.end();
  };
  if (any_among(freezing.kept_exact)) return "keep_exact";
  return any_among(freezing.non_parameters) ? "not a parameter" : "";
}

WeightFormats::WeightFormats(const Graph& graph, const Freezing& freezing, const Target& target,
                             const FrozenInputs& frozen)
    : freezing_(freezing), target_(target), frozen_(frozen) {
  if (freezing.format.empty()) return;
  feeds_choice_ = layers_before_choices(graph, [&](const Node& node) { return multiplies_by_weights(node, frozen); });
  if (freezing.format == "int4") choose_narrow_formats(graph);
}

void WeightFormats::choose_narrow_formats(const Graph& graph) {
  std::unordered_set<const Node*> feeds_product;
  for (const auto& node : std::views::reverse(graph.nodes))
    if (multiplies_matrices(*node) || node->op == Prim::attention || feeds_product.contains(node.get()))
      feeds_product.insert(node->operands.begin(), node->operands.end());
  std::vector<NarrowLayer> layers;
  for (const auto& node : graph.nodes) {
    const Node* weights = packable_weights(*node, frozen_);
    if (weights == nullptr || !reason_to_keep(*node, *weights, frozen_.sources_of(weights)).empty()) continue;
    const Shape& sizes = weights->sizes();
    const bool is_wide_head =
        !feeds_product.contains(node.get()) && sizes.back().constant() > wide_ratio * sizes.end()[-2].constant();
    layers.push_back({node.get(), weights, is_wide_head ? 6 : 4});
  }
  if (!target_.is_gpu() && freezing_.spends_spare_bits) spend_spare_bits(layers, graph, freezing_, frozen_);
  for (const NarrowLayer& layer : layers) bits_[layer.matmul] = layer.bits;
}

std::vector<WeightNote> WeightFormats::choose(const Node& matmul, const Node& weights) const {
  const std::vector<size_t> sources = frozen_.sources_of(&weights);
  WeightNote note;
  if (!freezing_.format.empty()) note.reason = reason_to_keep(matmul, weights, sources);
  if (note.reason.empty())
    note.format = bits_.contains(&matmul) ? fmt::format("int{}", bits_.at(&matmul)) : freezing_.format;
  // The first layer of an image model takes small differences of similar pixels, which bytes would blur.
  if (note.format.starts_with("int") && !target_.is_gpu() && has_few_channels(*matmul.operands[0]))
    note.format = "bf16";
  std::vector<WeightNote> notes;
  for (const size_t source : sources) notes.emplace_back(note).input = source;
  return notes;
}

std::string WeightFormats::reason_to_keep(const Node& matmul, const Node& weights,
                                          const std::vector<size_t>& sources) const {
  // Codes are a layer's weights, also where a model keeps them in buffers.
  const bool are_quantized = frozen_.are_quantized(&weights);
  const std::string reason = reason_to_keep_sources(freezing_, sources);
  if (are_quantized ? reason == "keep_exact" : !reason.empty()) return reason;
  if (are_quantized && !freezing_.format.starts_with("int")) return "quantised already";
  // A sum of less than a group of products averages out no errors. Such a matrix is often a table of frequencies.
  if (weights.sizes().end()[-2].constant() < WeightFormat::group ||
      product(weights.sizes()).constant() < fewest_elements)
    return "small";
  if (matmul.op == Prim::grouped_matmul && target_.is_gpu()) return "experts on a GPU";
  if (feeds_choice_.contains(&matmul)) return "feeds a choice";
  if (const auto found = freezing_.calibrated.find(frozen_.largest_source_of(&weights));
      found != freezing_.calibrated.end() && found->second.stays_exact)
    return "harms most";
  // A GPU reads f16 as well as it would bf16.
  const DType dtype = weights.type.dtype;
  const bool is_narrow = dtype == DType::bf16 || (dtype == DType::f16 && target_.is_gpu());
  return freezing_.format == "bf16" && is_narrow ? "16 bits already" : "";
}

}  // namespace fusee
