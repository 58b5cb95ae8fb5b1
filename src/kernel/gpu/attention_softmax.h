#pragma once

#include <span>

#include "kernel/ir/builder.h"

namespace fusee::kernel::simt {

/// What some of the keys give for one query: the highest score, and sums of weights that are relative to it.
struct PartialAttention {
  Value highest;
  Value total;
  /// Of the weights times some features of the values.
  Value sums;
};

/// What all the parts' keys give together.
PartialAttention merged(std::span<const PartialAttention> parts);

/// These pass over NaN, which reaches the result through its weight.
Value higher(Value a, Value b);
Value highest_lane(Value scores);

Value total_of_lanes(Value weights);

/// exp(score - highest), which is 0 for a score of minus infinity even if that is the highest.
Value weights_of(Value scores, Value highest);

}  // namespace fusee::kernel::simt
