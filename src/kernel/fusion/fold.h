#pragma once

#include <functional>

#include "kernel/ir/builder.h"

namespace fusee::kernel {

/// What is known of some of a row's elements: their sum, say, or the best of them and its position.
using Partial = std::vector<Value>;

/// A way to combine partial results, which is commutative and, but for rounding, associative.
struct Fold {
  Partial identity;
  std::function<Partial(const Partial&, const Partial&)> combine;
  /// It adds floating-point numbers, so that a long run of it has to carry its rounding errors along.
  bool drifts = false;
  /// If set, a quicker `combine` for one more element that comes after all that the first operand stands for.
  std::function<Partial(const Partial&, const Partial&)> append;
};

Fold fold_by(Value identity, std::function<Value(Value, Value)> combine);
/// Adds up `count` values side by side.
Fold sums(Builder& out, DType dtype, size_t count = 1);

Partial each_of(const Partial& partial, FunctionRef<Value(Value)> change);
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

}  // namespace fusee::kernel
