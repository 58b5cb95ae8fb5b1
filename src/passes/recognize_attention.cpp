#include "passes/recognize_attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "graph/pattern.h"
#include "graph/rewrite.h"
#include "passes/liveness.h"

namespace fusee {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

/// Looks at `source` through the views that lead from `end` up to `node`.
Node* replay_views(Graph& graph, const Node* node, const Node* end, Node* source) {
  if (node == end) return source;
  Node* inner = replay_views(graph, node->operands[0], end, source);
  return node->is(Family::view) ? graph.replay(*node, inner) : inner;
}

/// Negates beneath the views, where a mask is not yet repeated for every head.
Node* negated(Graph& graph, Node* mask) {
  Node* source = viewed(mask);
  return replay_views(graph, mask, source, graph.add(Prim::bit_xor, {source, graph.full(source->type, 1)}));
}

/// Whether a reshape changes only the batch dimensions, as `torch.matmul` does to flatten them.
bool keeps_matrices(const Node& node) {
  if (node.op != Prim::reshape) return false;
  const Shape& from = node.operands[0]->sizes();
  return node.rank() >= 2 && from.size() >= 2 && std::equal(from.end() - 2, from.end(), node.sizes().end() - 2);
}

Node* with_batch(Graph& graph, Node* matrices, const Node& like) {
  Shape sizes = like.sizes();
  std::copy(matrices->sizes().end() - 2, matrices->sizes().end(), sizes.end() - 2);
  return graph.reshape(matrices, sizes);
}

Node* transposed(Graph& graph, Node* matrices) {
  Dims dims = all_dims(matrices->rank());
  std::iter_swap(dims.end() - 2, dims.end() - 1);
  return graph.permute(matrices, dims);
}

/// A scale on the queries or the keys needs no rule: it stays where it is, and rounds as it did.
int recognize_spelled_out(Graph& graph) {
  // With a second reader, the score matrix would be stored after all.
  const ReadCounts reads = live_nodes(graph);
  const auto is_private = [&](const Node& node) { return reads.contains(&node) && reads.at(&node) == 1; };
  const auto rebatched = [&](const Pattern& step) {
    return either({step, Pattern(Prim::reshape, {step}).when(keeps_matrices).when(is_private)});
  };
  const auto is_positive = [](const Node& node) { return node.number() > 0.0 && std::isnormal(*node.number()); };
  const auto is_along_keys = [](const Node& node) {
    return node.op == Prim::softmax && node.dims(0) == Dims{node.rank() - 1};
  };

  const Pattern q, keys_transposed, v, bias, shown, hidden;
  const Pattern factor = Pattern().when(is_positive);
  const Pattern divisor = Pattern().when(is_positive);
  const Pattern fill = any_number();
  const Pattern products = rebatched(Pattern(Prim::matmul, {q, keys_transposed}).when(is_private));
  const Pattern scores =
      either({products, rebatched(either({products * factor, products / divisor}).when(is_private))});
  const Pattern masked =
      either({scores + bias, {Prim::where, {shown, scores, fill}}, {Prim::where, {hidden, fill, scores}}});
  const Pattern softmax =
      Pattern(Prim::softmax, {either({scores, rebatched(masked.when(is_private))})}).when(is_along_keys);
  const Pattern attention(Prim::matmul, {rebatched(softmax.when(is_private)), v});

  const auto replace = [&](const Match& m) {
    // The mask's batch dimensions are those in which it is a plain expand.
    const Node& like = m[masked] != nullptr ? *m[masked] : *m[softmax];
    std::vector operands{with_batch(graph, m[q], like), transposed(graph, with_batch(graph, m[keys_transposed], like)),
                         with_batch(graph, m[v], like)};
    if (m[bias] != nullptr) operands.push_back(m[bias]);
    if (m[shown] != nullptr) operands.push_back(m[shown]);
    if (m[hidden] != nullptr) operands.push_back(negated(graph, m[hidden]));
    const auto number = [&](const Pattern& part, double absent) {
      return m[part] != nullptr ? *m[part]->number() : absent;
    };
    const Attributes attributes{number(factor, 1) / number(divisor, 1), false, m[softmax]->flag(1),
                                number(fill, minus_infinity)};
    return graph.reshape(graph.add(Prim::attention, operands, attributes), m[attention]->sizes());
  };
  return apply_rules(graph, {rule(attention, replace)});
}

/// A bool mask is smaller, and tells the kernel which blocks it may skip.
Node* simplify_mask(Graph& graph, const Node& node) {
  if (node.op != Prim::attention || node.operands.size() < 4) return nullptr;
  std::vector<Node*> operands = node.operands;
  const Node* mask = operands.back();
  operands.pop_back();
  if (mask->number() == (mask->type.dtype == DType::boolean ? 1.0 : 0.0))
    return graph.add(Prim::attention, operands, node.attributes);

  const Node* source = mask;
  while (is_float(source->type.dtype) && (source->is(Family::view) || source->op == Prim::cast))
    source = source->operands[0];
  if (source->op != Prim::where || !is_float(source->type.dtype)) return nullptr;
  const auto chooses = [&](double if_true, double if_false) {
    return source->operands[1]->number() == if_true && source->operands[2]->number() == if_false;
  };
  Node* shown = source->operands[0];
  if (chooses(minus_infinity, 0)) {
    shown = negated(graph, shown);
  } else if (!chooses(0, minus_infinity)) {
    return nullptr;
  }
  operands.push_back(replay_views(graph, mask, source, shown));
  return graph.add(Prim::attention, operands, {node.real(0), node.flag(1), node.flag(2), minus_infinity});
}

}  // namespace

int recognize_attention(Graph& graph) {
  const int recognized = recognize_spelled_out(graph);
  return recognized + rewrite(graph, [&](Node& node) { return simplify_mask(graph, node); });
}

}  // namespace fusee
