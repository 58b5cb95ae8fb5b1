#include "passes/simplify/narrow_products.h"

#include <algorithm>
#include <unordered_set>

#include "graph/rewrite.h"
#include "graph/spans.h"

namespace fusee {
namespace {

bool pads_with_zeros(const Node& node) { return node.op == Prim::slice_scatter && node.operands[0]->number() == 0.0; }

/// The operand whose elements a node only moves about, or null.
Node* moved_by(const Node& node) {
  if (node.is(Family::view) || node.op == Prim::copy) return node.operands[0];
  return pads_with_zeros(node) ? node.operands[1] : nullptr;
}

/// The dtype that a value's elements had before they were widened.
DType original_dtype(const Node* node) {
  while (const Node* source = moved_by(*node)) node = source;
  return node->op == Prim::cast && node->type.dtype == DType::f32 ? node->operands[0]->type.dtype : node->type.dtype;
}

Node* before_widening(Graph& /*graph*/, Node& cast) { return cast.operands[0]; }
Node* in_bf16(Graph& graph, Node& value) { return graph.add(Prim::cast, {&value}, {DType::bf16}); }

/// Moves other elements about as `node` does: those that `replace` gives for its own.
Node* narrowed(Graph& graph, Node& node, Node* (*replace)(Graph&, Node&) = before_widening) {
  Node* source = moved_by(node);
  if (source == nullptr) return replace(graph, node);
  Node* narrow = narrowed(graph, *source, replace);
  if (!pads_with_zeros(node)) return graph.replay(node, narrow);
  Node* zeros = graph.full({narrow->type.dtype, node.sizes()}, *node.operands[0]->number());
  return graph.add(Prim::slice_scatter, {zeros, narrow}, node.attributes);
}

bool was_fp8(const Node* factor) { return factor->type.dtype == DType::f32 && is_fp8(original_dtype(factor)); }

/// f16 holds every value of both kinds, and has tensor cores.
Node* product_in_f16(Graph& graph, const Node& matmul) {
  const auto in_f16 = [&](Node* factor) { return graph.add(Prim::cast, {narrowed(graph, *factor)}, {DType::f16}); };
  return graph.add(Prim::matmul, {in_f16(matmul.operands[0]), in_f16(matmul.operands[1])});
}

bool has_many_queries(const Node& attention) {
  constexpr int64_t fewest_queries = 16;
  return attention.sizes()[attention.rank() - 2].hint() >= fewest_queries;
}

/// Whether an attention is what `skip_dead_rows` leaves of a last layer: one query, over values that no cache holds.
bool pools_sequence(const Node& node) {
  if (node.op != Prim::attention || node.sizes()[node.rank() - 2] != 1) return false;
  const Node* values = node.operands[2];
  while (values->is(Family::view) || values->is(Family::elementwise)) values = values->operands[0];
  return values->op == Prim::packed_matmul;
}

}  // namespace

bool attends_in_bulk(const Node& node) {
  // The example must not decide here, since a sequence gets the same bits in any batch.
  if (has_spans(node) || is_self_attention(node)) return is_self_attention(node);
  return node.op == Prim::attention && has_many_queries(node) &&
         node.operands[1]->sizes()[node.rank() - 2].hint() <= 2 * node.sizes()[node.rank() - 2].hint();
}

int narrow_factors(Graph& graph) {
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::matmul && node.op != Prim::attention) return nullptr;
    std::vector<Node*> operands = node.operands;
    // Attention's keys and values may be a large cache, of which it reads little.
    for (Node*& factor : std::span(operands).subspan(node.op == Prim::matmul ? 0 : 1, 2))
      if (factor->type.dtype == DType::f32 && is_narrow_float(original_dtype(factor)))
        factor = narrowed(graph, *factor);
    const auto was_bf16 = [](const Node* factor) { return original_dtype(factor) == DType::bf16; };
    if (attends_in_bulk(node) && std::ranges::all_of(std::span(operands).first(3), was_bf16) &&
        operands[0]->type.dtype == DType::f32)
      operands[0] = narrowed(graph, *operands[0]);
    if (operands == node.operands) return nullptr;
    Node* narrow = graph.add(node.op, std::move(operands), node.attributes);
    narrow->layout = node.layout;
    return narrow;
  });
}

int narrow_activations(Graph& graph) {
  const Users users = users_of(graph);
  const auto is_read_once = [&](const Node* link) {
    while (users.at(link).size() == 1 && moved_by(*link) != nullptr) link = moved_by(*link);
    return users.at(link).size() == 1 && (link->is(Family::elementwise) || link->is(Family::anchor));
  };
  std::unordered_set<const Node*> products;
  // Exact weights keep exact activations, and a lone row is never stored.
  for (const auto& node : graph.nodes)
    if (node->op == Prim::packed_matmul && node->format() != "f32" && node->sizes()[0] != 1 &&
        node->operands[0]->type.dtype == DType::f32 && is_read_once(node->operands[0]))
      products.insert(node.get());
  return rewrite(graph, [&](Node& node) -> Node* {
    const auto is_computed = [](const Node* factor) {
      return factor->type.dtype == DType::f32 && !viewed(factor)->is(Family::source) &&
             !viewed(factor)->is(Family::storage);
    };
    // A sentence of one token has no dead rows, and must be rounded as it is among longer ones.
    const bool is_attention = (attends_in_bulk(node) || pools_sequence(node)) &&
                              std::ranges::all_of(std::span(node.operands).first(3), is_computed);
    // From a cache in half precision, the kernel converts keys and values as it packs them, if the queries are bf16.
    const bool reads_cache = node.op == Prim::attention && has_many_queries(node) && is_computed(node.operands[0]) &&
                             is_half(node.operands[1]->type.dtype) && is_half(node.operands[2]->type.dtype);
    if (!is_attention && !reads_cache && !products.contains(&node)) return nullptr;
    std::vector<Node*> operands = node.operands;
    for (Node*& factor : std::span(operands).first(is_attention ? 3 : 1)) factor = narrowed(graph, *factor, in_bf16);
    return graph.add(node.op, std::move(operands), node.attributes);
  });
}

int narrow_products(Graph& graph) {
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::matmul && node.op != Prim::attention) return nullptr;
    if (node.op == Prim::matmul && std::ranges::all_of(node.operands, was_fp8)) return product_in_f16(graph, node);
    std::vector<Node*> operands = node.operands;
    const std::span factors = std::span(operands).first(node.op == Prim::matmul ? 2 : 3);
    const DType dtype = original_dtype(factors[0]);
    const auto was_widened = [&](const Node* x) { return x->type.dtype != dtype && original_dtype(x) == dtype; };
    if (!is_half(dtype) || !std::ranges::all_of(factors, was_widened)) return nullptr;
    for (Node*& factor : factors) factor = narrowed(graph, *factor);
    return graph.add(node.op, std::move(operands), node.attributes);
  });
}

}  // namespace fusee
