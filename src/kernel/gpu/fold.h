#pragma once

#include <functional>

#include "kernel/gpu/block.h"

namespace fusee::kernel::simt {

/// What is known of some of a row's elements: their sum, say, or the best of them and its position.
using Partial = std::vector<Value>;

/// A way to combine partial results, which is commutative and, but for rounding, associative.
struct Fold {
  Partial identity;
  std::function<Partial(const Partial&, const Partial&)> combine;
  /// It adds floating-point numbers, so that a long run of it has to carry its rounding errors along.
  bool drifts = false;
};

Fold fold_by(Value identity, std::function<Value(Value, Value)> combine);
/// Adds up `count` values side by side.
Fold sums(Builder& out, DType dtype, size_t count = 1);
/// Adds pairs of a rounded sum and what the rounding has lost, which is nearly as good as twice the precision.
Fold compensated_sum(Builder& out, DType dtype);
/// The value of such a pair.
Value corrected(const Partial& sum);

Partial select(Value condition, const Partial& if_true, const Partial& if_false);
/// Combines them pairwise.
Partial fold_all(const Fold& fold, std::vector<Partial> partials);
Partial fold_lanes(const Fold& fold, Partial partial);

/// A partial result that changes.
class Running {
 public:
  Running(const Partial& initial, int lanes);

  Partial get() const;
  void set(const Partial& partial) const;

 private:
  std::vector<Variable> variables_;
};

struct TeamResult {
  Partial total;
  /// That of the members before this one, if it was asked for.
  Partial before;
};

/// Combines the partial results of `team` threads that are `stride` apart, in the same way for each of them. All of the
/// block's threads must come here, and pass a barrier before they come again.
TeamResult fold_team(Block& out, const Fold& fold, Partial own, int team, int stride, bool wants_before = false);

}  // namespace fusee::kernel::simt
