#include "passes/rows/needed_rows.h"

#include <algorithm>
#include <ranges>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// A `mul`, `where` or `matmul` has the weights or the condition for an operand's rows in this other one.
size_t weights_for(const Reader& reader) { return reader.node->op == Prim::where ? 0 : 1 - reader.operand; }

/// The axes of those weights, unless a matmul does not sum over the tokens.
std::optional<Axes> axes_of_weights(const Reader& reader, Axes axes) {
  if (reader.node->op != Prim::matmul) return axes;
  const int last = reader.node->rank() - 1;
  const int summed = reader.operand == 0 ? last : last - 1;
  if (axes.token->dim != summed || (axes.sequence && axes.sequence->dim >= last - 1)) return std::nullopt;
  axes.token->dim = reader.operand == 0 ? last - 1 : last;
  return axes;
}

/// The dimensions of a gather's result along which the row that it reads may change.
Dims dims_of_rows(const Node& gather, const Axes& axes) {
  Dims dims = all_dims(gather.rank());
  std::erase_if(dims, [&](int dim) {
    return std::ranges::none_of(std::array{axes.sequence, axes.token}, [&](const std::optional<Axis>& axis) {
      return axis && may_vary_along(*gather.operands[axis->dim + 1], gather.sizes(), dim);
    });
  });
  return dims;
}

class Analysis {
 public:
  Analysis(const Graph& graph, const TokenAxes& batch, const Masks& masks)
      : batch_(batch), masks_(masks), users_(users_of(graph)) {}

  void visit(Node& node) {
    const Axes* axes = batch_.find(&node);
    const bool is_masked = batch_.attentions.contains(&node);
    if (axes != nullptr && is_row_wise(node, *axes) && is_only_needed_in_part(node, *axes)) rows.packed.insert(&node);
    // With every query computed, little would be saved.
    if (is_masked && (axes == nullptr || rows.packed.contains(&node))) {
      rows.attentions.push_back(&node);
      with_packed_keys_.insert(&node);
    }
  }

  NeededRows rows;

 private:
  bool is_row_wise(const Node& node, const Axes& axes) const {
    if (node.op == Prim::attention)
      return batch_.attentions.contains(&node) && axes == batch_.of_attention(node, node.rank() - 2);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const std::optional<Axes> below = operand_axes(node, i, axes);
      if (!below) return false;
      if (node.op != Prim::matmul || below->token || !below->sequence) continue;
      // All sequences' rows will share one matrix.
      const SplitShape split = split_shape(node.operands[i]->sizes(), *below);
      if (may_vary_along(*node.operands[i], split.sizes, split.sequence)) return false;
    }
    return !node.operands.empty();
  }

  bool is_only_needed_in_part(Node& node, const Axes& axes) {
    std::vector<Reader> readers;
    for (Node* user : users_.at(&node))
      for (size_t i = 0; i < user->operands.size(); ++i) {
        if (user->operands[i] != &node || takes_packed(*user, i, axes)) continue;
        // Relative positions' scores are gathered so, and attention reads them only within the spans.
        const auto gathered = user->op == Prim::gather && i == 0 ? gathered_axes(*user, axes) : std::nullopt;
        if (gathered && only_biases_scores(*user, *gathered)) continue;
        if (reads_some_rows({user, i}, axes)) {
          readers.push_back({user, i});
        } else {
          if (rows.obstacle == nullptr && batch_.contextual.contains(&node) && !masks_rows(node, axes))
            rows.obstacle = user;
          return false;
        }
      }
    rows.readers.insert(rows.readers.end(), readers.begin(), readers.end());
    return true;
  }

  /// What uses every row of such a value is no obstacle for those before it.
  bool masks_rows(Node& node, const Axes& axes) const {
    return (node.op == Prim::mul && reads_some_rows({&node, 0}, axes)) ||
           ((node.op == Prim::mul || node.op == Prim::where) && reads_some_rows({&node, 1}, axes));
  }

  bool takes_packed(const Node& user, size_t operand, const Axes& axes) const {
    if (with_packed_keys_.contains(&user) && (operand == 1 || operand == 2))
      return axes == batch_.of_attention(user, user.rank() - 2);
    return rows.packed.contains(&user) && (user.op != Prim::attention || operand == 0) &&
           operand_axes(user, operand, batch_.axes.at(&user)) == axes;
  }

  /// Whether a value ends only in masks, where its tokens are packed queries or keys.
  bool only_biases_scores(const Node& node, const Axes& axes) const {
    return std::ranges::all_of(users_.at(&node), [&](const Node* user) {
      for (size_t i = 0; i < user->operands.size(); ++i) {
        if (user->operands[i] != &node) continue;
        if (with_packed_keys_.contains(user) && i == 3) {
          const bool are_queries = rows.packed.contains(user) && axes == batch_.of_attention(*user, user->rank() - 2);
          if (!are_queries && axes != batch_.of_attention(*user, user->rank() - 1)) return false;
          continue;
        }
        if (user->op == Prim::attention || user->op == Prim::matmul) return false;
        const std::optional<Axes> next = result_axes(*user, i, axes);
        if (!next || !only_biases_scores(*user, *next)) return false;
      }
      return true;
    });
  }

  bool reads_some_rows(const Reader& reader, const Axes& axes) const {
    const Node& user = *reader.node;
    if (rows.packed.contains(&user) && user.op != Prim::gather) return false;
    if (user.op == Prim::slice)
      return user.dim() == axes.token->dim && user.operands[0]->sizes()[user.dim()] == batch_.tokens &&
             2 * user.size().hint() <= std::max<int64_t>(batch_.tokens.hint(), 2);
    if (user.op == Prim::gather) {
      const auto is_early = [&](const std::optional<Axis>& axis) {
        return !axis || masks_.is_early(user.operands[axis->dim + 1]);
      };
      return reader.operand == 0 && !rows.packed.contains(&user) && is_early(axes.sequence) && is_early(axes.token) &&
             product(pick(user.sizes(), dims_of_rows(user, axes))).hint() < product(user.operands[0]->sizes()).hint();
    }
    if (user.op != Prim::mul && user.op != Prim::matmul && (user.op != Prim::where || reader.operand == 0))
      return false;
    const Node* weights = user.operands[weights_for(reader)];
    const std::optional<Axes> own = axes_of_weights(reader, axes);
    if (!own || !masks_.is_early(weights) || !masks_.depends_on_input(weights)) return false;
    const Shape& sizes = user.operands[reader.operand]->sizes();
    if (weights->sizes()[own->token->dim] != sizes[axes.token->dim] ||
        (axes.sequence && weights->sizes()[axes.sequence->dim] != sizes[axes.sequence->dim]))
      return false;
    // A mask varies with the token, and not with the feature.
    const SplitShape split = split_shape(weights->sizes(), *own);
    return std::ranges::all_of(all_dims(static_cast<int>(split.sizes.size())), [&](int dim) {
      return dim == split.sequence || may_vary_along(*weights, split.sizes, dim) == (dim == split.token);
    });
  }

  const TokenAxes& batch_;
  const Masks& masks_;
  const Users users_;
  std::unordered_set<const Node*> with_packed_keys_;
};

Tensor rows_gathered_by(const Node& gather, const Axes& axes, const Tensor& none, Masks& masks) {
  const Dims dims = dims_of_rows(gather, axes);
  const Shape sizes = pick(gather.sizes(), dims);
  Tensors indices;
  for (const std::optional<Axis>& axis : {axes.sequence, axes.token}) {
    Tensor index = axis ? masks.copy_of(gather.operands[axis->dim + 1]) : full({DType::i64, gather.sizes()}, 0);
    for (int dim = 0; dim < gather.rank(); ++dim)
      if (!contains(dims, dim)) index = slice(index, dim, 0, min(gather.sizes()[dim], 1));
    index = reshape(index, {product(index.sizes())});
    indices.push_back(axis ? position_on(*axis, index, gather.operands[0]->sizes()[axis->dim]) : index);
  }
  return scatter(none, full({DType::boolean, indices[0].sizes()}, true), indices, replacing);
}

}  // namespace

NeededRows find_needed_rows(const Graph& graph, const TokenAxes& batch, const Masks& masks) {
  Analysis analysis(graph, batch, masks);
  for (const auto& node : std::views::reverse(graph.nodes)) analysis.visit(*node);
  return std::move(analysis.rows);
}

Tensor rows_read_by(const Reader& reader, const TokenAxes& batch, Masks& masks) {
  const Node& user = *reader.node;
  const Axes& axes = batch.axes.at(user.operands[reader.operand]);
  const Tensor none = full({DType::boolean, {batch.sequences, batch.tokens}}, false);
  if (user.op == Prim::gather) return rows_gathered_by(user, axes, none, masks);
  if (user.op == Prim::slice) {
    const Tensor position = positions(none.sizes(), 1);
    const Sym last = user.start() + (user.size() - 1) * user.step();
    return less_equal(min(user.start(), last), position) & less_equal(position, max(user.start(), last));
  }
  const Tensor weights = masks.copy_of(user.operands[weights_for(reader)]);
  const Tensor counts = user.op != Prim::where ? cast(weights, DType::boolean)
                        : reader.operand == 1  ? weights
                                               : ~weights;
  return Masks::any_in_row(counts, *axes_of_weights(reader, axes));
}

Tensor position_on(const Axis& axis, const Tensor& index, const Sym& dim_size) {
  const Tensor outer = axis.inner == 1 ? index : elementwise(Prim::div, index, axis.inner);
  return dim_size == axis.inner * axis.size ? outer : elementwise(Prim::rem, outer, axis.size);
}

}  // namespace fusee
