#pragma once

#include <optional>
#include <vector>

#include "runtime/program.h"

namespace fusee {

/// What deciding on shared launches needs to know about a step.
struct LaunchJob {
  std::vector<BufferId> reads;
  std::vector<BufferId> writes;
  /// Jobs of one kind may share a launch. One without a kind runs alone, and nothing moves past it.
  std::optional<int> kind;
  /// It reads only what no step writes, and so could run first of all.
  bool is_ready_at_once = false;
  /// What it writes, at the traced sizes.
  int64_t bytes = 0;
};

/// A small kernel takes little longer than its launch. This moves jobs up to earlier ones of their kind that they do
/// not depend on. It gives the jobs' numbers in sets, in the order in which these run.
std::vector<std::vector<size_t>> independent_sets(const std::vector<LaunchJob>& jobs);

}  // namespace fusee
