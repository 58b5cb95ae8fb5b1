#pragma once

#include <map>

#include "kernel/group.h"
#include "kernel/loops.h"

namespace fusee::kernel {

/// Functions that all of a program's kernels share, by name.
using Subroutines = std::map<std::string, Function>;

/// Builds the function that computes one task of a group. Templates make the loops; this gives them any node's value at
/// an index, and stores their results through the epilogue, so that neighbours fuse in at both ends.
class Emitter : public Loops {
 public:
  Emitter(std::string name, const Group& group, const Target& target, Subroutines& subroutines);

  const Group& group;
  Subroutines& subroutines;

  /// Cuts the work into a grid of tasks, and gives this task's place in it. Called once.
  Index task_in(const Shape& grid);
  /// The place of any task in the grid.
  Index place_in(const Shape& grid, Value task);
  const Sym& task_count() const { return task_count_; }

  /// Memory of this thread's own, aligned to a cache line.
  Buffer scratch(DType dtype, const Sym& elements);
  const Sym& scratch_bytes() const { return scratch_bytes_; }
  /// Runs `prepare` unless the task that this thread ran last had the same key.
  void once_per(const Sym& key, FunctionRef<void()> prepare);

  const Buffer& buffer_of(const Node* input) const { return buffers_.at(input); }
  Value evaluate(const Node* node, const Index& index);
  /// Computes and stores one element of a group that has no anchor.
  void store_root(const Index& index);
  /// Stores what follows from one element of the anchor.
  void store_anchor(const Index& index, Value value);
  /// The offset in the result of what follows from the anchor's element at `index`.
  Sym result_offset(const Index& index) const;

 private:
  class Evaluation;

  Index root_index(Index anchor_index) const;

  std::unordered_map<const Node*, Buffer> buffers_;
  /// The reshapes and permutes between the anchor and the root.
  std::vector<const Node*> epilogue_views_;
  Value task_;
  Value scratch_;
  Value fault_;
  Sym task_count_ = 1;
  Sym scratch_bytes_;
};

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
  Probe(const Emitter& emitter, const Shape& sizes, FunctionRef<void(Emitter&, const Index&)> body);

  /// Drops dimensions of size 1, and merges neighbours that every access treats as one.
  Nest nest(const Dims& order) const;
  /// Whether a vector along this dimension needs no gather.
  bool is_contiguous_along(int dim) const;
  bool depends_on(int dim) const;

 private:
  Shape sizes_;
  Index index_;
  std::vector<Sym> expressions_;
};

}  // namespace fusee::kernel
