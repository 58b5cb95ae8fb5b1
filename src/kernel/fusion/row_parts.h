// A fused group has several outputs, and several statistics: norms and reductions along the last dimension. A kernel
// keeps a row's statistics in registers, and works what is cheap out again from the inputs, which are in the cache by
// then.
#pragma once

#include <optional>

#include "kernel/fusion/group.h"

namespace fusee::kernel {

struct RowOutput {
  const Node* root = nullptr;
  /// In this order of its dimensions, each row or group has a run of `length` elements.
  Dims order;
  Sym length;
};

/// What is done once for each row, or once for each group of a row.
struct RowLevel {
  std::vector<const Node*> statistics;
  std::vector<RowOutput> outputs;
};

/// Parts share no statistic, so each has rows of its own.
struct RowPart {
  Sym rows;
  int64_t groups = 1;
  RowLevel per_row;
  RowLevel per_group;

  /// A place is a row, and at the inner level also a group.
  Index index_of(const Node& statistic, Index place, const Sym& position) const;
  Index index_of(const RowOutput& output, Index place, const Sym& position) const;
  /// The most elements that one pass over a row, or over a group, visits.
  static Sym length_of(const RowLevel& level);
};

/// Whether a node can be one of a fused group's statistics.
bool is_row_statistic(const Node& node);

/// Empty unless every use of a statistic can be proved to lie in that statistic's own row or group.
std::optional<std::vector<RowPart>> row_parts(const Group& group);

}  // namespace fusee::kernel
