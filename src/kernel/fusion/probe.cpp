#include "kernel/fusion/probe.h"

#include <algorithm>

namespace fusee::kernel {
namespace {

/// Its code is never run.
struct Trial : Evaluator {
  Trial(const Group& group, const Target& target) : Evaluator("trial", group, target) {
    readable_ = fault_ = parameter(pointer_type);
    sizes_.assign(group.graph.sizes.size(), parameter());
    attach_buffers([&](int) { return readable_; });
  }
};

}  // namespace

void Nest::place(const Index& counters, const Shape& sizes, Index& index) const {
  for (size_t level = 0; level < loops.size(); ++level) {
    const Index positions = unflatten(counters[level], pick(sizes, loops[level]));
    for (size_t i = 0; i < positions.size(); ++i) index[loops[level][i]] = positions[i];
  }
}

Probe::Probe(const Group& group, const Target& target, const Shape& sizes, Body body) : sizes_(sizes) {
  Trial trial(group, target);
  for (const Sym& size : sizes) index_.push_back(trial.bind(trial.integer(0), size));
  body(trial, index_);
  expressions_ = trial.expressions();
}

bool Probe::steps_at_most(int dim, int64_t widest) const {
  return std::ranges::all_of(expressions_, [&](const Sym& expression) {
    const std::optional<Sym> step = slope(expression, index_[dim]);
    return step && step->is_constant() && step->constant() >= 0 && step->constant() <= widest;
  });
}

bool Probe::depends_on(int dim) const {
  if (sizes_[dim] == 1) return false;
  return std::ranges::any_of(expressions_, [&](const Sym& expression) { return mentions(expression, index_[dim]); });
}

Nest Probe::nest(const Dims& order) const {
  const auto continues = [&](int outer, int inner) {
    return std::ranges::all_of(expressions_, [&](const Sym& expression) {
      const std::optional<Sym> step = slope(expression, index_[inner]);
      return step && slope(expression, index_[outer]) == *step * sizes_[inner];
    });
  };
  Nest nest;
  for (int dim : order) {
    if (sizes_[dim] == 1) continue;
    if (nest.loops.empty() || !continues(nest.loops.back().back(), dim)) nest.loops.emplace_back();
    nest.loops.back().push_back(dim);
  }
  if (nest.loops.empty()) nest.loops.emplace_back();
  for (const Dims& dims : nest.loops) nest.extents.push_back(product(pick(sizes_, dims)));
  return nest;
}

}  // namespace fusee::kernel
