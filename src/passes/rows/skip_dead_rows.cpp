#include "passes/rows/skip_dead_rows.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_set>

#include "dispatch/trace.h"
#include "graph/index_values.h"
#include "graph/rewrite.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"
#include "passes/rows/row_selector.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

/// A slice or a gather that reads few rows, with the nodes that only it needs.
struct Cone {
  /// Of the reader's operand.
  Axes axes;
  /// For a gather: the dimension of its result along which the rows' positions vary, or -1.
  int sequence_dim = -1;
  /// From the last to the first.
  std::vector<std::pair<Node*, Axes>> nodes;
};

std::optional<Cone> slice_of_few_rows(const Node& slice) {
  const Shape& sizes = slice.operands[0]->sizes();
  const Sym& all = sizes[slice.dim()];
  const bool are_few = (slice.size().is_constant() && !all.is_constant()) || 2 * slice.size().hint() <= all.hint();
  if (!are_few || all == 1 || !proves_at_most(1, slice.size())) return std::nullopt;
  return Cone{{.token = axis_at(sizes, slice.dim())}};
}

/// Such as `x[arange(batch), lengths - 1]`: it keeps all dimensions but one, in their order.
std::optional<Cone> gather_of_one_row(const Node& gather) {
  const Shape& sizes = gather.operands[0]->sizes();
  Cone cone;
  std::map<int, int> source_dims;
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] == 1) continue;
    const std::optional<Axes> kept = gathered_axes(gather, {.token = axis_at(sizes, dim)});
    if (kept ? !source_dims.empty() && kept->token->dim <= source_dims.rbegin()->first : cone.axes.token.has_value())
      return std::nullopt;
    kept ? void(source_dims[kept->token->dim] = dim) : void(cone.axes.token = axis_at(sizes, dim));
  }
  if (!cone.axes.token) return std::nullopt;
  for (int dim = 0; dim < gather.rank(); ++dim) {
    if (gather.sizes()[dim] != 1 && !source_dims.contains(dim)) return std::nullopt;
    if (!may_vary_along(*gather.operands[cone.axes.token->dim + 1], gather.sizes(), dim)) continue;
    if (std::exchange(cone.sequence_dim, dim) >= 0) return std::nullopt;
    cone.axes.sequence = axis_at(sizes, source_dims.at(dim));
  }
  return cone;
}

bool is_row_wise(const Node& node, const Axes& axes) {
  if (node.operands.empty()) return false;
  // A causal rule has to go into the mask, whose fill must not get in the way.
  if (node.op == Prim::attention && node.is_causal() && node.fill() != -infinity) return false;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const std::optional<Axes> below = operand_axes(node, i, axes);
    // Each sequence has rows of its own, so an operand that they share cannot be narrowed.
    if (!below || (below->token && below->sequence.has_value() != axes.sequence.has_value())) return false;
  }
  return true;
}

class ConeFinder {
 public:
  explicit ConeFinder(const Graph& graph) : users_(users_of(graph)) {
    for (const auto& node : graph.nodes) positions_.emplace(node.get(), positions_.size());
    writes_state_ = std::ranges::count(graph.nodes, Prim::update, &Node::op) > 0;
  }

  /// Empty unless it saves a product.
  std::optional<Cone> cone_of(const Node& reader) const {
    std::optional<Cone> cone = reader.op == Prim::slice    ? slice_of_few_rows(reader)
                               : reader.op == Prim::gather ? gather_of_one_row(reader)
                                                           : std::nullopt;
    if (!cone) return cone;
    struct Demand {
      Node* node;
      Axes axes;
      size_t uses = 0;
    };
    std::map<size_t, Demand, std::greater<>> pending;
    const auto demand = [&](Node* node, const Axes& axes) {
      Demand& entry = pending.try_emplace(positions_.at(node), Demand{node, axes}).first->second;
      entry.uses += entry.axes == axes ? 1 : 0;
    };
    demand(reader.operands[0], cone->axes);
    bool has_product = false;
    while (!pending.empty()) {
      const auto [node, axes, uses] = pending.extract(pending.begin()).mapped();
      if (uses != users_.at(node).size() || !is_row_wise(*node, axes) || stays_merged(*node)) continue;
      cone->nodes.emplace_back(node, axes);
      has_product |= node->op == Prim::matmul || node->op == Prim::attention;
      for (size_t i = 0; i < node->operands.size(); ++i)
        if (const Axes below = *operand_axes(*node, i, axes); below.token) demand(node->operands[i], below);
    }
    return has_product ? cone : std::nullopt;
  }

 private:
  /// A prompt that fills a cache shares its packed weights with the decoding step, which merges Q, K and V. With its
  /// queries projected apart, those weights would be packed twice.
  bool stays_merged(const Node& node) const {
    return writes_state_ && node.op == Prim::matmul &&
           std::ranges::count(users_.at(node.operands[0]), Prim::matmul, &Node::op) > 1;
  }

  const Users users_;
  bool writes_state_ = false;
  std::unordered_map<const Node*, size_t> positions_;
};

Selection selection_of(const Node& reader, const Cone& cone) {
  if (reader.op == Prim::slice) return {.tokens = reader.size(), .start = reader.start(), .step = reader.step()};
  Tensor positions = traced_tensor(reader.operands[cone.axes.token->dim + 1]);
  for (int dim = 0; dim < reader.rank(); ++dim)
    if (dim != cone.sequence_dim) positions = slice(positions, dim, 0, 1);
  const Sym sequences = product(positions.sizes());
  return {.sequences = sequences, .tokens = 1, .position_of = reshape(positions, {sequences, 1}).node};
}

Node* narrow(Graph& graph, const Node& reader, const Cone& cone) {
  std::unordered_map<const Node*, Axes> replayed(cone.nodes.begin(), cone.nodes.end());
  RowSelector selector(graph, selection_of(reader, cone), [&](const Node& node, const Axes& axes) {
    return replayed.contains(&node) && replayed.at(&node) == axes;
  });
  for (const auto& [node, axes] : std::views::reverse(cone.nodes)) {
    const bool moves_queries = node->op == Prim::attention && node->is_causal() && axes.token->dim == node->rank() - 2;
    Node* equal = moves_queries ? with_causal_rule_in_mask(graph, *node) : node;
    replayed.emplace(equal, axes);
    selector.set(node, axes, selector.select(equal, axes));
  }
  return selector.select(reader.operands[0], cone.axes);
}

/// Where several slices read a value's first few rows, as DeiT's two heads do, has them read one slice of it.
void share_leading_slices(Graph& graph) {
  std::unordered_map<const Node*, int64_t> ends;
  for (const auto& [value, users] : users_of(graph)) {
    const auto is_fixed = [&](const Node* user) {
      return user->op == Prim::slice && user->dim() == users[0]->dim() && user->step() == 1 &&
             user->start().is_constant() && user->size().is_constant();
    };
    if (users.size() < 2 || !std::ranges::all_of(users, is_fixed)) continue;
    int64_t end = 0;
    for (const Node* user : users) end = std::max(end, (user->start() + user->size()).constant());
    if (2 * end <= value->sizes()[users[0]->dim()].hint()) ends.emplace(value, end);
  }
  if (ends.empty()) return;
  std::unordered_map<const Node*, Node*> shared;
  rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::slice || !ends.contains(node.operands[0])) return nullptr;
    Node* value = node.operands[0];
    if (!shared.contains(value))
      shared[value] = graph.add(Prim::slice, {value}, {Sym(node.dim()), Sym(0), Sym(ends.at(value)), Sym(1)});
    return graph.replay(node, shared.at(value));
  });
  remove_dead_code(graph);
}

int narrow_outermost_cones(Graph& graph) {
  const ConeFinder finder(graph);
  std::unordered_map<const Node*, Cone> cones;
  std::unordered_set<const Node*> taken;
  for (const auto& node : std::views::reverse(graph.nodes)) {
    std::optional<Cone> cone = taken.contains(node.get()) ? std::nullopt : finder.cone_of(*node);
    if (!cone) continue;
    for (const auto& [member, axes] : cone->nodes) taken.insert(member);
    cones.emplace(node.get(), std::move(*cone));
  }
  if (cones.empty()) return 0;
  const TraceScope trace(graph);
  const int rewrites = rewrite(
      graph, [&](Node& node) { return cones.contains(&node) ? narrow(graph, node, cones.at(&node)) : nullptr; });
  remove_dead_code(graph);
  return rewrites;
}

}  // namespace

int skip_dead_rows(Graph& graph) {
  // A cone may hold the reader of another, along a second dimension.
  constexpr int most_rounds = 3;
  if (computes_after_updates(graph)) return 0;
  share_leading_slices(graph);
  int rewrites = 0;
  for (int round = 0, last = 1; round < most_rounds && last > 0; ++round)
    rewrites += last = narrow_outermost_cones(graph);
  return rewrites;
}

}  // namespace fusee
