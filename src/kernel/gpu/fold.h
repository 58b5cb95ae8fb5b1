#pragma once

#include "kernel/fusion/fold.h"
#include "kernel/gpu/block.h"

namespace fusee::kernel::simt {

/// Adds pairs of a rounded sum and what the rounding has lost, which is nearly as good as twice the precision.
Fold compensated_sum(Builder& out, DType dtype);
/// The value of such a pair.
Value corrected(const Partial& sum);

struct TeamResult {
  Partial total;
  /// That of the members before this one, if it was asked for.
  Partial before;
};

/// Combines the partial results of `team` threads that are `stride` apart, in the same way for each of them. All of the
/// block's threads must come here, and pass a barrier before they come again.
TeamResult fold_team(Block& out, const Fold& fold, Partial own, int team, int stride, bool wants_before = false);

}  // namespace fusee::kernel::simt
