#pragma once

#include <map>

#include "kernel/fusion/probe.h"

namespace fusee::kernel {

/// Functions that all of a program's kernels share, by name.
using Subroutines = std::map<std::string, Function>;

/// Builds the function with which a CPU computes one task of a group.
class Emitter : public Evaluator {
 public:
  Emitter(std::string name, const Group& group, const Target& target, Subroutines& subroutines);

  /// Calls a function that all of the program's kernels share. `build` writes its body at the first use of its name.
  void call_subroutine(const std::string& name, FunctionRef<void(Builder&)> build, const std::vector<Value>& arguments);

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

 private:
  Subroutines& subroutines_;
  Value task_;
  Value scratch_;
  Sym task_count_ = 1;
  Sym scratch_bytes_;
};

}  // namespace fusee::kernel
