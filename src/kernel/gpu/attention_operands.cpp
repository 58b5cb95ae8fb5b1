#include "kernel/gpu/attention_operands.h"

#include <cmath>

#include "kernel/fusion/probe.h"

namespace fusee::kernel::simt {
namespace {

/// With more, each head fills tiles by itself.
constexpr int64_t most_queries_to_fold = 16;

/// How many neighbours along the last batch dimension have the same keys and values.
int64_t count_sharing_heads(const Group& group, const Target& target) {
  const Node& anchor = *group.anchor;
  const int head_dim = anchor.rank() - 3;
  if (head_dim < 0 || !anchor.sizes()[head_dim].is_constant()) return 1;
  const int64_t heads = anchor.sizes()[head_dim].constant();
  const Block out(group, target, 1);
  const auto repeats = [&](const Node* node, int64_t times) {
    Shape sizes = node->sizes();
    sizes[head_dim] = heads / times;
    sizes.push_back(times);
    const Probe probe(out, sizes, [&](Evaluator& trial, Index index) {
      index[head_dim] = index[head_dim] * times + index.back();
      index.pop_back();
      trial.evaluate(node, index);
    });
    return !probe.depends_on(node->rank());
  };
  for (int64_t times = heads; times > 1; --times)
    if (heads % times == 0 && repeats(anchor.operands[1], times) && repeats(anchor.operands[2], times)) return times;
  return 1;
}

}  // namespace

AttentionOperands::AttentionOperands(const Group& group, const Target& target)
    : anchor(*group.anchor),
      dtype(anchor.operands[0]->type.dtype),
      queries(anchor.sizes()[anchor.rank() - 2]),
      keys(anchor.operands[1]->sizes()[anchor.rank() - 2]),
      depth(anchor.operands[1]->sizes().back()),
      features(anchor.sizes().back()),
      batch(anchor.sizes().begin(), anchor.sizes().end() - 2) {
  if (!is_causal() && queries.hint() <= most_queries_to_fold) sharing_heads_ = count_sharing_heads(group, target);
  if (!batch.empty()) batch.back() = batch.back() / sharing_heads_;
  rows = queries * sharing_heads_;
  const auto folded = [&](Node* node) {
    return views_.reshape(node, MatrixOperand{node, batch}.index(rows, node->sizes().back()));
  };
  query_ = folded(anchor.operands[0]);
  if (anchor.operands.size() == 4) mask_ = folded(anchor.operands[3]);
}

AttentionProblem AttentionOperands::problem() const {
  return {.dtype = dtype,
          .batch = product(batch).hint(),
          .rows = rows.hint(),
          .keys = keys.hint(),
          .depth = depth.hint(),
          .features = features.hint(),
          .has_fixed_keys = keys.is_constant(),
          .has_mask = mask_ != nullptr,
          .mask_hides = mask_ != nullptr && mask_->type.dtype == DType::boolean && fill() == -INFINITY};
}

Index AttentionOperands::unfolded(Index place, const Sym& head) const {
  if (!place.empty()) place.back() = place.back() * sharing_heads_ + head;
  return place;
}

Index AttentionOperands::result_index(const Index& place, const Sym& row, const Sym& feature) const {
  const Index query = unflatten(row, {sharing_heads_, queries});
  return MatrixOperand{&anchor, unfolded(place, query[0])}.index(query[1], feature);
}

}  // namespace fusee::kernel::simt
