// An embedding table becomes row-major int8, with a scale in bf16 for each 64 neighbours in a row. With one scale for a
// whole row, the outliers in BERT's and GPT-2's tables would raise the error of the worst rows from 1.5% to 4%.

#include "passes/freeze/quantize_embeddings.h"

#include <algorithm>
#include <map>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"
#include "passes/analysis/discrete_choices.h"
#include "passes/freeze/weight_formats.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

/// Kernels take up to 64 columns at once, and would have to gather the scales of smaller groups.
constexpr int64_t group = 64;
/// Tables with at most so many rows hold positions or token types, and narrower ones biases. They take few bytes, and
/// each row's error would be in every input.
constexpr int64_t most_rows_of_small_table = 4096;
constexpr int64_t least_width = 16;

/// Whether a node takes whole rows of a frozen matrix, as the call's data picks them.
bool is_lookup(const Node& node, const FrozenInputs& frozen) {
  if (node.op != Prim::gather || node.operands.size() != 3 || node.rank() == 0) return false;
  const Node& rows = *node.operands[1];
  return frozen.holds(node.operands[0]) && !frozen.determines(&node) &&
         node.sizes().back() == node.operands[0]->sizes()[1] && rows.op == Prim::expand &&
         rows.operands[0]->sizes().back() == 1;
}

/// The frozen inputs that a call reads other than through a lookup.
std::unordered_set<size_t> read_otherwise(const Graph& graph, const FrozenInputs& frozen) {
  std::unordered_set<size_t> sources;
  const auto add = [&](const Node* value) {
    if (frozen.determines(value)) std::ranges::copy(frozen.sources_of(value), std::inserter(sources, sources.end()));
  };
  for (const auto& node : graph.nodes)
    if (!frozen.determines(node.get()))
      std::for_each(node->operands.begin() + (is_lookup(*node, frozen) ? 1 : 0), node->operands.end(), add);
  std::ranges::for_each(graph.outputs, add);
  return sources;
}

std::unordered_set<const Node*> tables_before_choices(const Graph& graph, const FrozenInputs& frozen) {
  const auto is_layer = [&](const Node& node) {
    return is_lookup(node, frozen) || node.op == Prim::convolution || node.op == Prim::winograd ||
           multiplies_by_weights(node, frozen);
  };
  std::unordered_set<const Node*> tables;
  for (const Node* layer : layers_before_choices(graph, is_layer))
    if (layer->op == Prim::gather) tables.insert(layer->operands[0]);
  return tables;
}

/// The codes [rows, width], and the scales [rows, groups].
Tensors quantize_rows(const Tensor& table) {
  const Sym& rows = table.size(0);
  const Sym groups = ceil_div(table.size(1), group);
  const Tensor grouped =
      reshape(pad(cast(table, DType::f32), 1, 0, groups * group - table.size(1), 0.0), {rows, groups, group});
  // Rounding the scale must not push the largest element beyond 127.
  const Tensor scales = cast(reduce(abs(grouped), {2}, "max") * (1 / 126.5), DType::bf16);
  const Tensor levels = elementwise(Prim::round, grouped / cast(scales, DType::f32));
  // A scale of zero, or one that is not finite, decides its group's values whatever the codes are.
  const Tensor codes = cast(where(is_nan(levels), 0.0, minimum(maximum(levels, -127), 127)), DType::i8);
  return {slice(reshape(codes, {rows, groups * group}), 1, 0, table.size(1)), squeeze(scales, {2})};
}

Tensor look_up(const Node& lookup, const Tensors& packed) {
  const Tensor& codes = packed[0];
  const Sym& groups = packed[1].size(1);
  const Tensor repeated = broadcast_to(unsqueeze(packed[1], 2), {codes.size(0), groups, group});
  const Tensor scales = slice(reshape(repeated, {codes.size(0), groups * group}), 1, 0, codes.size(1));
  const Tensors indices{traced_tensor(lookup.operands[1]), traced_tensor(lookup.operands[2])};
  return cast(cast(gather(codes, indices), DType::f32) * cast(gather(scales, indices), DType::f32), lookup.type.dtype);
}

}  // namespace

int quantize_embeddings(Graph& graph, const Freezing& freezing, std::vector<WeightNote>& notes) {
  FrozenInputs frozen(graph, freezing.inputs);
  std::vector<const Node*> tables;
  for (const auto& node : graph.nodes)
    if (is_lookup(*node, frozen) && std::ranges::count(tables, node->operands[0]) == 0)
      tables.push_back(node->operands[0]);
  if (tables.empty()) return 0;
  const std::unordered_set<size_t> needed = read_otherwise(graph, frozen);
  const std::unordered_set<const Node*> feed_choices = tables_before_choices(graph, frozen);

  std::map<const Node*, Tensors> packed;
  for (const Node* table : tables) {
    const std::vector<size_t> sources = frozen.sources_of(table);
    // A table that is tied to a layer shares that layer's form. Beside any other reader, a copy would only add bytes.
    if (std::ranges::any_of(sources, [&](size_t source) { return needed.contains(source); })) continue;
    WeightNote note{.reason = reason_to_keep_sources(freezing, sources)};
    const bool is_small =
        table->sizes()[0].constant() <= most_rows_of_small_table || table->sizes()[1].constant() < least_width;
    if (note.reason.empty() && is_small) note.reason = "small";
    if (note.reason.empty() && feed_choices.contains(table)) note.reason = "feeds a choice";
    if (note.reason.empty()) {
      note.format = "int8";
      packed[table] = frozen.add_packing({table}, [](const Tensors& values) { return quantize_rows(values[0]); });
    }
    for (const size_t source : sources) {
      note.input = source;
      if (std::ranges::count(notes, note) == 0) notes.push_back(note);
    }
  }

  const TraceScope trace(graph);
  const int count = rewrite(graph, [&](Node& node) {
    const bool reads_packed = node.op == Prim::gather && packed.contains(node.operands[0]) && !frozen.determines(&node);
    return reads_packed ? look_up(node, packed.at(node.operands[0])).node : nullptr;
  });
  remove_dead_code(graph);
  frozen.empty_unread_sources();
  return count;
}

}  // namespace fusee
