#pragma once

#include "kernel/gpu/attention_operands.h"
#include "kernel/gpu/attention_softmax.h"

namespace fusee::kernel::simt {

/// Where a block's sums go: through the epilogue, or, if blocks split the keys, to scratch memory for a second launch.
class AttentionResults {
 public:
  AttentionResults(Block& out, const AttentionOperands& operands, const Sym& splits);

  const Sym splits;

  /// Takes the `number`-th vector of a row's features. Both may lie past the edges.
  void deliver(const Index& batch, const Sym& row, const Sym& number, const Sym& split,
               const PartialAttention& part) const;
  /// The whole of the second launch. It has no blocks if there is only one split.
  void combine_splits() const;

 private:
  void for_features(const Sym& row, const Sym& number, int lanes, FunctionRef<void(const Sym&, const Sym&)> body) const;
  Sym line_of(const Index& batch, const Sym& row, const Sym& split) const;
  void store_result(const Index& index, const PartialAttention& all) const;

  Block& out_;
  const AttentionOperands& operands_;
  const Sym pitch_;
  Buffer highest_;
  Buffer totals_;
  Buffer sums_;
};

}  // namespace fusee::kernel::simt
