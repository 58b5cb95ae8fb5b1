// Attention over a packed batch. Its fifth operand is a table with a row for each sequence. Keys and values have a
// batch size of 1, and all sequences' rows end to end. The mask keeps the padded batch's shape and positions.
#pragma once

#include <algorithm>

#include "graph/graph.h"

namespace fusee {

/// The table's columns: a sequence's first packed row, the position of that row in the mask, and its number of rows.
enum SpanColumn : uint8_t { span_row, span_position, span_length, span_columns };

inline bool has_spans(const Node& node) { return node.op == Prim::attention && node.operands.size() == 5; }

/// Whether an attention has a query for each of its keys.
inline bool is_self_attention(const Node& node) {
  return node.op == Prim::attention && node.sizes()[node.rank() - 2] == node.operands[1]->sizes()[node.rank() - 2];
}

/// The softmax of a self-attention that stays spelled out, as one with a cap on its scores does.
inline bool weighs_all_pairs(const Node& node) {
  return node.op == Prim::softmax && node.rank() >= 3 && node.dims() == Dims{node.rank() - 1} &&
         node.sizes().back() == node.sizes()[node.rank() - 2];
}

/// Whether a graph takes whole sequences through attention, as an encoder or a prompt does.
inline bool encodes_sequences(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const auto& node) {
    return has_spans(*node) || is_self_attention(*node) || weighs_all_pairs(*node);
  });
}

/// Whether the queries and the result are packed like the keys. If not, each sequence has all of its own.
inline bool has_packed_queries(const Node& node) { return has_spans(node) && is_self_attention(node); }

}  // namespace fusee
