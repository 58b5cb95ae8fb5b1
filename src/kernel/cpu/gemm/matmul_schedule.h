#pragma once

#include "core/sym.h"
#include "graph/sites.h"
#include "graph/target.h"

namespace fusee::kernel {

/// A product as the tiles see it: rows come from the broadcast operand, and columns lie along the lanes.
struct MatmulProblem {
  DType dtype = DType::f32;
  Sym rows;
  Sym columns;
  Sym depth;
  bool rows_are_contiguous = false;
  /// Whether the operand with the columns is plain memory, with neighbouring columns side by side.
  bool columns_are_contiguous = false;
  bool stores_along_rows = false;
  /// Both operands are bf16, and neither is a convolution's windows.
  bool is_plain_bf16 = false;
};

/// A task is one block of rows times one block of columns. No choice here changes a result's bits between thread
/// counts.
struct MatmulSchedule {
  int64_t row_block = 0;
  int64_t column_block = 0;
  int64_t depth_block = 0;
  /// Up to this many columns beyond the last whole vector are done as dot products, `dot_columns` at a time.
  int most_dots = 0;
  int dot_columns = 1;
  bool packs = true;
  /// Whether a last panel of few vectors is folded.
  bool folds = false;
  /// Whether the panels hold pairs of bf16, which one instruction multiplies.
  bool pairs = false;
  /// Whether a task fetches what its epilogue and the next task will need.
  bool looks_ahead = true;
};

MatmulSchedule choose_schedule(const MatmulProblem& problem, const Target& target, const Knobs& knobs);

}  // namespace fusee::kernel
