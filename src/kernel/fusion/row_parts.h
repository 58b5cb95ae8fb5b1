// What a kernel of rows does for each row: it computes statistics (reductions, norms, softmax) and keeps them in
// registers, and then writes outputs. What is cheap is computed again from the inputs, which are in the cache by then.
//
// A group with an anchor is the simple case: one part with one statistic, whose epilogue is the only output. A fused
// group may have several of each, along the last dimension.
#pragma once

#include <functional>
#include <optional>

#include "graph/target.h"
#include "kernel/fusion/group.h"

namespace fusee::kernel {

/// The loops over one row of a statistic's operand, or of an output.
struct RowLoops {
  const Node* node = nullptr;
  Shape extents;
  /// A place is a position in the part's `rows`, and at the inner level also a group.
  std::function<Index(const Index& place, const Index& counters)> index_at;

  Sym length() const { return product(extents); }
};

/// What is done once for each row, or once for each group of a row.
struct RowLevel {
  std::vector<RowLoops> statistics;
  std::vector<RowLoops> outputs;

  /// The most elements that one pass visits.
  Sym length() const;
};

/// Parts share no statistic, so each has rows of its own.
struct RowPart {
  /// The loops over the rows.
  Shape rows;
  /// Whether neighbours in memory belong to one row.
  bool lies_along_rows = true;
  /// Whether a vector of neighbouring rows needs only plain loads and stores.
  bool is_contiguous_across = false;
  int64_t groups = 1;
  RowLevel per_row;
  RowLevel per_group;

  /// A row's elements, with those of its groups.
  Sym length() const { return max(per_row.length(), groups * per_group.length()); }
};

/// Whether a node can be one of a fused group's statistics.
bool is_row_statistic(const Node& node);
/// Whether every use of a fused group's statistics can be proved to lie in the statistic's own row or group.
bool works_row_by_row(const Group& group);

std::vector<RowPart> row_parts(const Group& group, const Target& target);

}  // namespace fusee::kernel
