#pragma once

#include "graph/sites.h"

namespace fusee {

/// One of a graph's kernels as a program of its own, whose inputs are what that kernel reads.
struct Excerpt {
  const Node* node = nullptr;
  /// Planning fills these in: the inputs that no step of the whole program writes, and whether any may be indices.
  std::vector<size_t> weights;
  bool has_indices = false;
};

/// How a graph that has been through the passes becomes a program.
struct Planning {
  bool fuses_rows = true;
  bool fuses_after_collectives = true;
  bool allows_tf32 = false;
  /// If null, every kernel gets its default schedule.
  Sites* sites = nullptr;
  Excerpt* excerpt = nullptr;
  /// Leaves out the machine code, which takes most of the time and has no part in any choice.
  bool stops_before_code = false;
};

}  // namespace fusee
