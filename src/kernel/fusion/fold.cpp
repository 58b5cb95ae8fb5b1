#include "kernel/fusion/fold.h"

#include <algorithm>

namespace fusee::kernel {

Fold fold_by(Value identity, std::function<Value(Value, Value)> combine) {
  return {{identity},
          [combine = std::move(combine)](const Partial& a, const Partial& b) { return Partial{combine(a[0], b[0])}; }};
}

Fold sums(Builder& out, DType dtype, size_t count) {
  const auto add = [](Partial a, const Partial& b) {
    std::ranges::transform(a, b, a.begin(), std::plus());
    return a;
  };
  return {Partial(count, out.number(0, dtype)), add, is_float(dtype)};
}

Partial each_of(const Partial& partial, FunctionRef<Value(Value)> change) {
  Partial result;
  for (Value value : partial) result.push_back(change(value));
  return result;
}

Partial select(Value condition, const Partial& if_true, const Partial& if_false) {
  Partial result;
  for (Value value : if_true) result.push_back(select(condition, value, if_false[result.size()]));
  return result;
}

Partial fold_all(const Fold& fold, std::vector<Partial> partials) {
  for (size_t gap = 1; gap < partials.size(); gap *= 2)
    for (size_t i = 0; i + gap < partials.size(); i += 2 * gap)
      partials[i] = fold.combine(partials[i], partials[i + gap]);
  return partials[0];
}

Partial fold_lanes(const Fold& fold, Partial partial) {
  while (partial[0].lanes() > 1)
    partial = fold.combine(each_of(partial, [](Value value) { return half_of(value, 0); }),
                           each_of(partial, [](Value value) { return half_of(value, 1); }));
  return partial;
}

Running::Running(const Partial& initial, int lanes) {
  for (Value value : initial) variables_.emplace_back(splat(value, lanes));
}

Partial Running::get() const {
  Partial partial;
  for (const Variable& variable : variables_) partial.push_back(variable.get());
  return partial;
}

void Running::set(const Partial& partial) const {
  for (size_t i = 0; i < variables_.size(); ++i) variables_[i].set(partial[i]);
}

}  // namespace fusee::kernel
