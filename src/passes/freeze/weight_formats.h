#pragma once

#include <unordered_set>

#include "passes/freeze/freeze_weights.h"
#include "passes/freeze/frozen_inputs.h"

namespace fusee {

/// The frozen matrix [depth, columns] that a matmul multiplies activations by, or those of all its groups. Null for any
/// other node.
const Node* packable_weights(const Node& node, const FrozenInputs& frozen);
bool multiplies_by_weights(const Node& node, const FrozenInputs& frozen);
/// Why what is made from these inputs stays exact, however it is used. Empty if it need not.
std::string reason_to_keep_sources(const Freezing& freezing, const std::vector<size_t>& sources);

/// Decides which of a graph's weights `quantize` may round, and to which format. docs/quantization.md has the rules.
class WeightFormats {
 public:
  WeightFormats(const Graph& graph, const Freezing& freezing, const Target& target, const FrozenInputs& frozen);

  /// For a matmul whose right operand repeats `weights`, a frozen matrix [depth, columns]. Each input that it
  /// follows from gets the same note.
  std::vector<WeightNote> choose(const Node& matmul, const Node& weights) const;

 private:
  void choose_narrow_formats(const Graph& graph);
  std::string reason_to_keep(const Node& matmul, const Node& weights, const std::vector<size_t>& sources) const;

  const Freezing& freezing_;
  const Target& target_;
  const FrozenInputs& frozen_;
  std::unordered_set<const Node*> feeds_choice_;
  /// Under `int4`, for each matmul that is quantised.
  std::unordered_map<const Node*, int> bits_;
};

}  // namespace fusee
