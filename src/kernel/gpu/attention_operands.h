#pragma once

#include "kernel/gpu/attention_schedule.h"
#include "kernel/gpu/shared_tile.h"

namespace fusee::kernel::simt {

/// An attention node as a batch of matrices. If there are few queries, the heads that share their keys and values count
/// as one with more rows, so that they share the loads too.
class AttentionOperands {
 public:
  AttentionOperands(const Group& group, const Target& target);

  const Node& anchor;
  const DType dtype;
  const Sym queries;
  const Sym keys;
  const Sym depth;
  const Sym features;
  Shape batch;
  Sym rows;

  double scale() const { return anchor.scale(); }
  bool is_causal() const { return anchor.is_causal(); }
  bool zeroes_masked_rows() const { return anchor.zeroes_masked_rows(); }
  double fill() const { return anchor.fill(); }
  AttentionProblem problem() const;

  MatrixOperand query(const Index& place) const { return {query_, place}; }
  MatrixOperand key(const Index& place) const { return {anchor.operands[1], unfolded(place, 0)}; }
  MatrixOperand value(const Index& place) const { return {anchor.operands[2], unfolded(place, 0)}; }
  /// Its node is null if there is none.
  MatrixOperand mask(const Index& place) const { return {mask_, place}; }
  Index result_index(const Index& place, const Sym& row, const Sym& feature) const;

 private:
  Index unfolded(Index place, const Sym& head) const;

  int64_t sharing_heads_ = 1;
  Graph views_;
  const Node* query_ = nullptr;
  const Node* mask_ = nullptr;
};

}  // namespace fusee::kernel::simt
