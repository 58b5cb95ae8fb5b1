#include "passes/recognize/recognize_attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "graph/pattern.h"
#include "graph/rewrite.h"
#include "passes/analysis/liveness.h"

namespace fusee {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();
/// Adding any score that occurs in practice leaves such a number as it is, even in f64.
constexpr double swallows_scores = -1e30;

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

/// Whether all elements are one value, which may be known only at call time. `depth` bounds the search.
bool is_uniform(const Node& node, int depth) {
  const Node& source = *viewed(&node);
  if (source.op == Prim::full || product(source.sizes()) == 1) return true;
  return depth > 0 && source.is(Family::elementwise) &&
         std::ranges::all_of(source.operands, [&](const Node* operand) { return is_uniform(*operand, depth - 1); });
}

/// The one value of a uniform node, in a tensor of these sizes, which are all 1.
Node* scalar_of(Graph& graph, Node* uniform, const Shape& ones) {
  Node* source = viewed(uniform);
  if (source->op == Prim::full) return graph.add(Prim::full, {}, {source->type.dtype, ones, source->value()});
  if (product(source->sizes()) == 1) return graph.reshape(source, ones);
  std::vector<Node*> operands = source->operands;
  for (Node*& operand : operands) operand = scalar_of(graph, operand, ones);
  return graph.add(source->op, std::move(operands), source->attributes);
}

/// The primitive's scale is a positive constant. Any other, such as the root of a symbolic size, moves to the queries.
double take_scale(Graph& graph, Prim op, Node* by, Node*& queries) {
  if (const std::optional<double> number = by->number(); number > 0.0 && std::isnormal(*number))
    return op == Prim::mul ? *number : 1 / *number;
  Node* scalar = scalar_of(graph, by, Shape(queries->rank(), 1));
  queries = graph.add(op, {queries, graph.add(Prim::expand, {scalar}, {queries->sizes()})});
  return 1;
}

/// A scale on the queries or the keys needs no rule: it stays where it is, and rounds as it did.
int recognize_spelled_out(Graph& graph) {
  // With a second reader, the score matrix would be stored after all.
  const ReadCounts reads = live_nodes(graph);
  const auto is_private = [&](const Node& node) { return reads.contains(&node) && reads.at(&node) == 1; };
  const auto rebatched = [&](const Pattern& step) {
    return either({step, Pattern(Prim::reshape, {step}).when(keeps_matrices).when(is_private)});
  };
  const auto is_along_keys = [](const Node& node) {
    return node.op == Prim::softmax && node.dims() == Dims{node.rank() - 1};
  };

  const Pattern q = Pattern().when([](const Node& node) { return !is_fp8(node.type.dtype); });
  const Pattern keys_transposed, v, bias, shown, hidden, inner_bias;
  // A constant that is 0 or not finite would give NaN in other places once it had moved to the queries.
  const Pattern factor =
      Pattern().when([](const Node& node) { return is_uniform(node, 4) && std::isnormal(node.number().value_or(1)); });
  const Pattern fill = any_number();
  const Pattern products = rebatched(Pattern(Prim::matmul, {q, keys_transposed}).when(is_private));
  const Pattern scaled = either({products * factor, products / factor});
  const Pattern scores = either({products, rebatched(scaled.when(is_private))});
  // A bias may also lie under a mask, as relative positions' does. Only a fill that swallows any score can join it.
  const Pattern biased = rebatched((scores + inner_bias).when(is_private));
  const Pattern lowest = any_number().when([](const Node& node) { return node.number() <= swallows_scores; });
  const Pattern masked = either({scores + bias,
                                 {Prim::where, {shown, scores, fill}},
                                 {Prim::where, {hidden, fill, scores}},
                                 biased + bias,
                                 {Prim::where, {shown, biased, lowest}},
                                 {Prim::where, {hidden, lowest, biased}}});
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
    if (m[inner_bias] != nullptr) {
      Node* inner = graph.reshape(m[inner_bias], like.sizes());
      operands[3] = m[bias] != nullptr ? graph.add(Prim::add, {inner, m[bias]})
                                       : graph.add(Prim::where, {operands[3], inner, m[lowest]});
    }
    const double scale = m[scaled] != nullptr ? take_scale(graph, m[scaled]->op, m[factor], operands[0]) : 1;
    const Attributes attributes{scale, false, m[softmax]->zeroes_masked_rows(),
                                m[fill] != nullptr ? *m[fill]->number() : minus_infinity};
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
  const auto has_infinity = [&] { return is_float(source->type.dtype) && source->type.dtype != DType::e4m3; };
  while (has_infinity() && (source->is(Family::view) || source->op == Prim::cast)) source = source->operands[0];
  if (source->op != Prim::where || !has_infinity()) return nullptr;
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
  return graph.add(Prim::attention, operands,
                   {node.scale(), node.is_causal(), node.zeroes_masked_rows(), minus_infinity});
}

}  // namespace

int recognize_attention(Graph& graph) {
  const int recognized = recognize_spelled_out(graph);
  return recognized + rewrite(graph, [&](Node& node) { return simplify_mask(graph, node); });
}

}  // namespace fusee
