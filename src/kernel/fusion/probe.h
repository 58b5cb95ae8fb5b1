#pragma once

#include "kernel/fusion/evaluator.h"

namespace fusee::kernel {

/// Dimensions that a loop nest walks as one each, outermost first.
struct Nest {
  std::vector<Dims> loops;
  Shape extents;

  /// Sets the entries of `index` that the loops' counters stand for.
  void place(const Index& counters, const Shape& sizes, Index& index) const;
};

/// Finds out which dimensions can share a loop, by building `body` once for a trial.
class Probe {
 public:
  using Body = FunctionRef<void(Evaluator&, const Index&)>;

  Probe(const Group& group, const Target& target, const Shape& sizes, Body body);
  Probe(const Evaluator& out, const Shape& sizes, Body body) : Probe(out.group, out.target, sizes, body) {}

  /// Drops dimensions of size 1, and merges neighbours that every access treats as one.
  Nest nest(const Dims& order) const;
  /// Whether a vector along this dimension needs no gather.
  bool is_contiguous_along(int dim) const { return steps_at_most(dim, 1); }
  /// Whether all that it reads and writes moves forward along this dimension, by at most so many elements a step.
  bool steps_at_most(int dim, int64_t widest) const;
  bool depends_on(int dim) const;

 private:
  Shape sizes_;
  Index index_;
  std::vector<Sym> expressions_;
};

}  // namespace fusee::kernel
