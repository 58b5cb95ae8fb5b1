// The arithmetic of reductions, norms and softmax, for every device. A template supplies the passes over a row.
#pragma once

#include "kernel/fusion/evaluator.h"
#include "kernel/fusion/fold.h"

namespace fusee::kernel {

/// One row of a statistic's operand, or a vector of neighbouring rows.
class Row {
 public:
  /// `position` counts within the row, and is given only for `argmax` and `argmin`.
  using Term = FunctionRef<Partial(Value element, Value position)>;

  /// One pass, which combines the terms of all elements.
  virtual Partial fold(const Fold& how, Term term) = 0;
  /// Makes the later passes see `exp(x - highest)` in place of each element `x`.
  virtual void exponentiate(Value highest) = 0;
  /// A value that is near enough to the mean to take deviations from, if one can be had without a pass.
  virtual std::optional<Value> quick_centre() { return std::nullopt; }

 protected:
  ~Row() = default;
};

/// Makes the passes that `node` needs over the row.
Evaluator::Statistic compute_statistic(Loops& out, const Node& node, Row& row);

/// The fold for a `kind` of reduction or scan.
Fold fold_for(Loops& out, const std::string& kind, DType dtype);

}  // namespace fusee::kernel
