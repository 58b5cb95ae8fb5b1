// At step s, every rank sends a chunk to the rank s places on, so each link is busy in both directions. A rank's own
// chunk needs no link: it is computed last before a sum, and first after a gather.
// What lies between a matmul and its collective either moves whole rows or is elementwise, and the two commute.

#include "passes/collective_fusion.h"

#include <algorithm>
#include <unordered_set>

#include "graph/rewrite.h"
#include "passes/analysis/rows.h"

namespace fusee {
namespace {

using Step = FunctionRef<Node*(Node*)>;

bool is_plain_matmul(const Node& node) { return node.op == Prim::matmul && node.rank() == 2; }
bool is_along_rows(const Node& node) { return node.dim() != node.rank() - 1; }
bool pads_rows(const Node& node) {
  return node.op == Prim::slice_scatter && is_along_rows(node) && node.operands[0]->op == Prim::full;
}

/// PyTorch scatters and gathers along a later dimension by cutting a tensor up, and joining the parts another way.
bool rejoins_rows(const Node& node) {
  if (node.op != Prim::concat || !is_along_rows(node)) return false;
  return std::ranges::all_of(node.operands, [&](const Node* part) {
    return part->op == Prim::slice && is_along_rows(*part) && part->operands[0] == node.operands[0]->operands[0];
  });
}

/// The value whose rows a node only moves, drops or pads, or null.
Node* source_of_rows(const Node& node) {
  if (node.rank() == 0) return nullptr;
  if (pads_rows(node)) return node.operands[1];
  if (rejoins_rows(node)) return node.operands[0]->operands[0];
  const bool moves = regroups_rows(node) || (node.op == Prim::slice && is_along_rows(node)) ||
                     (node.op == Prim::permute && node.dims().back() == node.rank() - 1);
  return moves ? node.operands[0] : nullptr;
}

/// Does to the rows of `value` what `move` does to those of its source, but pads with zeros.
Node* moved(Graph& graph, const Node& move, Node* value) {
  const Shape sizes = with_width(move.sizes(), value->sizes().back());
  if (move.op == Prim::reshape) return graph.reshape(value, sizes);
  if (pads_rows(move)) return graph.add(move.op, {graph.full({value->type.dtype, sizes}, 0), value}, move.attributes);
  if (move.op != Prim::concat) return graph.replay(move, value);
  std::vector<Node*> parts;
  for (const Node* part : move.operands) parts.push_back(graph.replay(*part, value));
  return graph.add(move.op, parts, move.attributes);
}

class Chunker {
 public:
  Chunker(Graph& graph, const ProcessGroup& group) : graph_(graph), group_(group), users_(users_of(graph)) {
    for (const auto& node : graph.nodes) {
      if (node->op == Prim::wait && is_ours(*node, "reduce_scatter") && collective_of(*node).how == "sum" &&
          ends_product(*sent_by(*node)))
        chunked_.insert(node.get());
      if (const Node* gather = is_plain_matmul(*node) ? gather_before(node->operands[0]) : nullptr)
        chunked_.insert({gather, node.get()});
    }
  }

  int run() {
    rewrite(graph_, [&](Node& node) -> Node* {
      if (!chunked_.contains(&node)) return nullptr;
      if (node.op == Prim::matmul) return product_in_chunks(node);
      replaced_.push_back(&node);
      return is_ours(node, "all_gather") ? gather_in_chunks(node) : sum_in_chunks(node);
    });
    erase_collectives(graph_, replaced_);
    return static_cast<int>(replaced_.size());
  }

 private:
  bool is_ours(const Node& wait, std::string_view kind) const {
    const Collective collective = collective_of(wait);
    return collective.kind == kind && collective.group == group_ && wait.rank() > 1;
  }

  /// Whether a value is a matmul with its epilogue, none of which is needed for anything else.
  bool ends_product(const Node& node, size_t readers = 1) {
    if (users_.at(&node).size() != readers) return false;
    bool does = is_plain_matmul(node);
    if (const Node* source = source_of_rows(node)) {
      does = ends_product(*source, node.op == Prim::concat ? node.operands.size() : 1);
    } else if (is_harmless_elementwise(node)) {
      does = std::ranges::any_of(node.operands, [&](const Node* operand) { return ends_product(*operand); });
    }
    // A matmul is cut for its gather or for its sum, not for both.
    does = does && !chunked_.contains(&node);
    if (does) products_.insert(&node);
    return does;
  }

  /// The one operand of an elementwise node whose rows differ, or null.
  static Node* varying_operand(const Node& node) {
    const auto varies = [](const Node* operand) { return !has_equal_rows(*operand); };
    if (!is_harmless_elementwise(node) || std::ranges::count_if(node.operands, varies) != 1) return nullptr;
    return *std::ranges::find_if(node.operands, varies);
  }

  /// Other than the padding that makes the ranks' shares equal. All gathered rows are going to be multiplied.
  bool drops_rows(const Node& node) const {
    if (rejoins_rows(node)) return row_count(node) != row_count(*source_of_rows(node));
    return node.op == Prim::slice && round_up(node.size(), group_.ranks) != node.operands[0]->sizes()[node.dim()];
  }

  const Node* gather_before(const Node* node) const {
    while (node != nullptr && node->op != Prim::wait) {
      if (drops_rows(*node) || pads_rows(*node)) return nullptr;
      node = node->is(Family::elementwise) ? varying_operand(*node) : source_of_rows(*node);
    }
    return node != nullptr && is_ours(*node, "all_gather") ? node : nullptr;
  }

  int rank_at(int distance) const { return (group_.rank + group_.ranks + distance) % group_.ranks; }

  Node* shift(Node* chunk, int distance, const std::string& how) {
    return add_collective(graph_, chunk, {"shift", how, group_, {distance}});
  }

  /// The rows of `node` that `select` picks from any value with as many.
  Node* chunk_of(Node* node, Step select) {
    if (!products_.contains(node)) return select(node);
    if (node->op == Prim::matmul) return graph_.replay(*node, select(node->operands[0]));
    if (node->is(Family::elementwise)) {
      std::vector<Node*> operands;
      for (Node* operand : node->operands) operands.push_back(chunk_of(operand, select));
      return graph_.add(node->op, operands, node->attributes);
    }
    const auto select_moved = [&](Node* value) { return select(moved(graph_, *node, value)); };
    Node* source = source_of_rows(*node);
    Node* chunk = chunk_of(source, select_moved);
    if (!pads_rows(*node)) return chunk;
    Node* is_real = select_moved(graph_.full({DType::boolean, source->sizes()}, 1));
    return graph_.add(Prim::where, {is_real, chunk, select(node->operands[0])});
  }

  Node* sum_in_chunks(const Node& wait) {
    const Sym& share = wait.sizes()[0];
    const auto chunk_for = [&](int rank) {
      return chunk_of(sent_by(wait), [&](Node* value) {
        Node* rows = graph_.add(Prim::slice, {value}, {Sym(0), share * rank, share, Sym(1)});
        return graph_.reshape(rows, {row_count(*rows), rows->sizes().back()});
      });
    };
    std::vector<Node*> terms(group_.ranks);
    for (int distance = 1; distance < group_.ranks; ++distance)
      terms[rank_at(-distance)] = shift(chunk_for(rank_at(distance)), distance, "sum");
    terms[group_.rank] = chunk_for(group_.rank);
    Node* sum = nullptr;
    for (Node* term : terms) {
      Node* wide = graph_.add(Prim::cast, {term}, {compute_type(wait.type.dtype)});
      sum = sum == nullptr ? wide : graph_.add(Prim::add, {sum, wide});
    }
    return graph_.add(Prim::cast, {sum}, {wait.type.dtype});
  }

  Node* gather_in_chunks(const Node& wait) {
    std::vector<Node*> chunks(group_.ranks, sent_by(wait));
    for (int distance = 1; distance < group_.ranks; ++distance)
      chunks[rank_at(-distance)] = shift(sent_by(wait), distance, collective_of(wait).how);
    return *gathers_.insert(graph_.add(Prim::concat, chunks, {Sym(0)})).first;
  }

  /// What `finish` makes of the rows of `node`, worked out chunk by chunk.
  Node* in_chunks(Node* node, Step finish) {
    if (gathers_.contains(node)) {
      std::vector<Node*> results;
      for (Node* chunk : node->operands) results.push_back(finish(chunk));
      return graph_.add(Prim::concat, results, {Sym(0)});
    }
    if (Node* source = source_of_rows(*node)) return moved(graph_, *node, in_chunks(source, finish));
    Node* varying = varying_operand(*node);
    return in_chunks(varying, [&](Node* chunk) {
      std::vector<Node*> operands;
      for (Node* x : node->operands)
        operands.push_back(x == varying ? chunk : with_rows_repeated(graph_, *x, chunk->sizes()));
      return finish(graph_.add(node->op, operands, node->attributes));
    });
  }

  Node* product_in_chunks(const Node& matmul) {
    return in_chunks(matmul.operands[0], [&](Node* chunk) {
      Node* product = graph_.replay(matmul, graph_.reshape(chunk, {row_count(*chunk), chunk->sizes().back()}));
      return graph_.reshape(product, with_width(chunk->sizes(), matmul.sizes().back()));
    });
  }

  Graph& graph_;
  const ProcessGroup& group_;
  const Users users_;
  /// The waits, and the matmuls after gathers.
  std::unordered_set<const Node*> chunked_;
  /// The matmuls before sums, and the nodes in between.
  std::unordered_set<const Node*> products_;
  std::unordered_set<Node*> gathers_;
  std::vector<const Node*> replaced_;
};

}  // namespace

int collective_fusion(Graph& graph, const ProcessGroup& group) { return Chunker(graph, group).run(); }

}  // namespace fusee
