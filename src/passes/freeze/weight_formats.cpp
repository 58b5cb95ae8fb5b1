#include "passes/freeze/weight_formats.h"

#include <algorithm>
#include <ranges>

#include "graph/resemblance.h"
#include "graph/weight_format.h"
#include "passes/analysis/discrete_choices.h"

namespace fusee {
namespace {

/// A matrix with fewer elements takes less than 4 KiB, so rounding it gains nothing.
constexpr int64_t fewest_elements = 1024;
/// A last layer with so many more columns than depth gets 6 bits in place of 4. At 4 bits, a vocabulary's layer alone
/// would double what quantising adds to the perplexity.
constexpr int64_t wide_ratio = 4;

}  // namespace

bool multiplies_by_weights(const Node& node, const FrozenInputs& frozen) {
  return node.op == Prim::matmul &&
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
  for (const auto& node : std::views::reverse(graph.nodes))
    if (node->op == Prim::matmul || node->op == Prim::attention || feeds_product_.contains(node.get()))
      feeds_product_.insert(node->operands.begin(), node->operands.end());
  feeds_choice_ = layers_before_choices(graph, [&](const Node& node) { return multiplies_by_weights(node, frozen); });
}

std::vector<WeightNote> WeightFormats::choose(const Node& matmul, const Node& weights) const {
  const std::vector<size_t> sources = frozen_.sources_of(&weights);
  WeightNote note;
  if (!freezing_.format.empty()) note.reason = reason_to_keep(matmul, weights, sources);
  const Shape& sizes = weights.sizes();
  const bool is_wide_head = !feeds_product_.contains(&matmul) && sizes[1].constant() > wide_ratio * sizes[0].constant();
  if (note.reason.empty()) note.format = freezing_.format == "int4" && is_wide_head ? "int6" : freezing_.format;
  std::vector<WeightNote> notes;
  for (const size_t source : sources) notes.emplace_back(note).input = source;
  return notes;
}

std::string WeightFormats::reason_to_keep(const Node& matmul, const Node& weights,
                                          const std::vector<size_t>& sources) const {
  if (std::string reason = reason_to_keep_sources(freezing_, sources); !reason.empty()) return reason;
  // A sum of less than a group of products averages out no errors. Such a matrix is often a table of frequencies.
  if (weights.sizes()[0].constant() < WeightFormat::group || product(weights.sizes()).constant() < fewest_elements)
    return "small";
  if (feeds_choice_.contains(&matmul)) return "feeds a choice";
  // A GPU reads f16 as well as it would bf16.
  const DType dtype = weights.type.dtype;
  const bool is_narrow = dtype == DType::bf16 || (dtype == DType::f16 && target_.is_gpu());
  return freezing_.format == "bf16" && is_narrow ? "16 bits already" : "";
}

}  // namespace fusee
