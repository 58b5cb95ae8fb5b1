// Each rank takes over some rows from all the others, which is right only if they would have computed the same. So each
// gather carries a digest of the operations before it, and the ranks compare a checksum of the other values that go in.

#include "passes/sequence_parallel.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <unordered_set>

#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "graph/text.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "passes/analysis/rows.h"

namespace fusee {
namespace {

using NodeSet = std::unordered_set<const Node*>;

bool is_norm(const Node& node) { return node.op == Prim::rms_norm || node.op == Prim::layer_norm; }

/// Whether each row of a node needs only that row of its operands.
bool works_by_rows(const Node& node) {
  if (is_norm(node) || (node.op == Prim::reduce && (node.kind() == "mean" || node.kind() == "sum")))
    return node.dims() == Dims{node.rank() - 1};
  if (node.op == Prim::expand) return row_count(node) == row_count(*node.operands[0]);
  return is_harmless_elementwise(node) || regroups_rows(node);
}

/// The nodes that each rank is to compute only for its own rows.
class ShardedNodes {
 public:
  ShardedNodes(const Graph& graph, const ProcessGroup& group) : users_(users_of(graph)) {
    const auto is_candidate = [&](const Node* node) { return candidates_.contains(node); };
    for (const auto& node : graph.nodes)
      if (node->op == Prim::wait ? is_sum_of_rows(*node, group)
                                 : std::ranges::any_of(node->operands, is_candidate) && works_by_rows(*node))
        candidates_.insert(node.get());
    for (const auto& node : graph.nodes)
      if (is_candidate(node.get()) && ends_norm(*node)) sharded_.insert(narrowest_after(node.get()));
    for (const auto& node : std::views::reverse(graph.nodes)) {
      if (!contains(node.get())) continue;
      std::ranges::copy_if(node->operands, std::inserter(sharded_, sharded_.end()), is_candidate);
    }
  }

  bool contains(const Node* node) const { return sharded_.contains(node); }
  bool is_needed_whole(const Node* node) const {
    return !std::ranges::all_of(users_.at(node), [&](const Node* user) { return contains(user); });
  }

 private:
  static bool is_sum_of_rows(const Node& wait, const ProcessGroup& group) {
    const Collective collective = collective_of(wait);
    return collective.is_sum("all_reduce") && collective.group == group && is_float(wait.type.dtype) && wait.rank() > 1;
  }

  /// A spelled-out norm ends where a statistic is applied to the row that it came from.
  bool ends_norm(const Node& node) const {
    return is_norm(node) || (node.is(Family::elementwise) && std::ranges::any_of(node.operands, [&](const Node* x) {
                               return x->op == Prim::expand && candidates_.contains(x);
                             }));
  }

  /// Follows a norm's weight, rounding and static quantisation to where the fewest bytes have to be gathered.
  const Node* narrowest_after(const Node* norm) const {
    const Node* narrowest = norm;
    for (const Node* node = norm; users_.at(node).size() == 1;) {
      const Node* user = users_.at(node)[0];
      const auto is_shared = [&](const Node* x) {
        return x == node || (!candidates_.contains(x) && has_equal_rows(*x));
      };
      if (!(is_harmless_elementwise(*user) || regroups_rows(*user)) || !std::ranges::all_of(user->operands, is_shared))
        break;
      node = user;
      if (byte_size(node->type.dtype) < byte_size(narrowest->type.dtype)) narrowest = node;
    }
    return narrowest;
  }

  const Users users_;
  NodeSet candidates_;
  NodeSet sharded_;
};

/// One i64 that depends on every bit of a value, and on its place.
Tensor checksum_of(const Tensor& value) {
  constexpr DType same_size[] = {DType::i8, DType::i16, DType::i32, DType::i64};
  Tensor bits = reshape(value, {value.numel()});
  if (is_float(bits.dtype()))
    bits = call_primitive(Prim::bitcast, {bits}, {same_size[std::countr_zero<uint64_t>(byte_size(bits.dtype()))]});
  const Tensor spread = (cast(bits, DType::i64) + iota(bits.numel()) * Sym(0x61c88647)) * Sym(0x2545f4914f6cdd1d);
  return reduce(spread ^ elementwise(Prim::shift_right, spread, Sym(29)), {0}, "sum");
}

class Sharder {
 public:
  Sharder(Graph& graph, const ProcessGroup& group) : graph_(graph), group_(group), sharded_(graph, group) {
    for (const auto& node : graph.nodes)
      if (sharded_.contains(node.get())) last_ = node.get();
  }

  int run() {
    const TraceScope trace(graph_);
    rewrite(graph_, [&](Node& node) { return sharded_.contains(&node) ? visit(node) : nullptr; });
    erase_collectives(graph_, replaced_);
    return static_cast<int>(replaced_.size());
  }

 private:
  Node* visit(Node& node) {
    Node* own = own_rows_[&node] = shard(node);
    Node* whole = sharded_.is_needed_whole(&node) ? gather(own, node) : nullptr;
    if (whole != nullptr) own_rows_[whole] = own;
    if (&node == last_ && checksum_) add_collective(graph_, checksum_->node, {"agree", "", group_});
    return whole;
  }

  Sym share_of(const Node& node) const { return ceil_div(row_count(node), group_.ranks); }

  /// As a matrix with the same number of rows for each rank.
  Node* padded(Node* value) {
    const Shape sizes{share_of(*value) * group_.ranks, value->sizes().back()};
    Node* matrix = graph_.reshape(value, {row_count(*value), sizes[1]});
    if (matrix->sizes() == sizes) return matrix;
    return graph_.add(Prim::slice_scatter, {graph_.full({value->type.dtype, sizes}, 0), matrix},
                      {Sym(0), Sym(0), Sym(1)});
  }

  Node* shard(Node& node) {
    if (node.op == Prim::wait) {
      replaced_.push_back(&node);
      return noted(add_collective(graph_, padded(sent_by(node)), {"reduce_scatter", "sum", group_}));
    }
    std::vector<Node*> operands;
    for (Node* operand : node.operands) operands.push_back(own_rows_of(operand));
    if (node.op == Prim::reshape) return operands[0];
    for (const Node* operand : operands) recipe_ += fmt::format("%{} ", numbers_.at(operand));
    Attributes attributes = node.attributes;
    if (node.is(Family::anchor)) attributes[0] = Shape{1};
    if (node.op == Prim::expand)
      return noted(graph_.add(node.op, operands, {with_width(operands[0]->sizes(), node.sizes().back())}));
    for (const Attribute& attribute : attributes) recipe_ += text_of(attribute);
    return noted(graph_.add(node.op, operands, attributes));
  }

  Node* own_rows_of(Node* value) {
    if (const auto found = own_rows_.find(value); found != own_rows_.end()) return found->second;
    assume_shared(value);
    const Sym share = share_of(*value);
    return own_rows_[value] =
               noted(has_equal_rows(*value)
                         ? with_rows_repeated(graph_, *value, {share, value->sizes().back()})
                         : graph_.add(Prim::slice, {padded(value)}, {Sym(0), share * group_.rank, share, Sym(1)}));
  }

  void assume_shared(Node* value) {
    while (value->op == Prim::expand || value->op == Prim::reshape) value = value->operands[0];
    if (value->number()) {
      recipe_ += text_of(value->value());
    } else if (checked_.insert(value).second) {
      const Tensor checksum = checksum_of(traced_tensor(value));
      checksum_ = checksum_ ? *checksum_ * Sym(31) + checksum : checksum;
    }
  }

  Node* noted(Node* own) {
    numbers_.emplace(own, numbers_.size());
    recipe_ += fmt::format("{} {}\n", own->traits().name, name_of(own->type.dtype));
    return own;
  }

  Node* gather(Node* own, const Node& node) {
    Node*& all = gathered_[own];
    if (all == nullptr) {
      recipe_ = fmt::format("{:x}", std::hash<std::string>()(recipe_ + std::to_string(numbers_.at(own))));
      all = add_collective(graph_, own, {"all_gather", recipe_, group_});
    }
    return graph_.reshape(graph_.add(Prim::slice, {all}, {Sym(0), Sym(0), row_count(node), Sym(1)}), node.sizes());
  }

  Graph& graph_;
  const ProcessGroup& group_;
  const ShardedNodes sharded_;
  const Node* last_ = nullptr;
  std::unordered_map<const Node*, Node*> own_rows_;
  std::unordered_map<const Node*, Node*> gathered_;
  std::vector<const Node*> replaced_;
  /// What has been done to this rank's rows, without the sizes, which one rank may know and another not.
  std::string recipe_;
  std::unordered_map<const Node*, size_t> numbers_;
  NodeSet checked_;
  std::optional<Tensor> checksum_;
};

}  // namespace

int sequence_parallel(Graph& graph, const ProcessGroup& group) { return Sharder(graph, group).run(); }

}  // namespace fusee
