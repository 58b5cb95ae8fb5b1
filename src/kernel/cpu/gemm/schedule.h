#pragma once

#include "kernel/cpu/gemm/contraction.h"

namespace fusee::kernel {

/// A product as the tiles see it: rows come from the broadcast operand, and columns lie along the lanes.
struct MatmulProblem {
  DType dtype = DType::f32;
  Sym rows;
  Sym columns;
  Sym depth;

  /// What the operand with the rows holds, and its strides in elements if it is plain memory.
  DType row_dtype = DType::f32;
  std::optional<Sym> row_stride;
  bool rows_are_contiguous = false;
  /// If rows come in shorter runs than the depth, blocks of the depth are multiples of those.
  Sym run;

  /// Set if the operand with the columns is packed already.
  const WeightFormat* format = nullptr;
  /// Beside integers, the values in a cell of the rows. `depth` counts values too.
  int cell = 0;
  DType column_dtype = DType::f32;
  /// Whether that operand is plain memory, with neighbouring columns side by side.
  bool columns_are_side_by_side = false;
  /// Both operands are bf16 in plain memory.
  bool is_plain_bf16 = false;
  bool sums_in_order = false;
  /// Whether `rows` are one run of a grouped product.
  bool has_runs = false;
  bool uses_matrix_unit = false;
  /// Whether there are so many rows that it pays to widen narrow integers once for all of them.
  bool widens = false;
  /// Whether the weights are likely to be in level 2 already.
  bool weights_are_cached = false;

  bool stores_along_rows = false;
  /// If the result is quantised, blocks of columns are whole cells.
  int64_t column_unit = 1;
};

/// A task is one block of rows times one block of columns. No choice here changes a result's bits between thread
/// counts.
struct MatmulSchedule {
  Tiling tiling;
  /// For columns beyond the last whole vector, of which it takes up to `most_dots`.
  Tiling dot_tiling;
  int most_dots = 0;

  /// The most that a block has. Resident blocks of rows share their tiles evenly.
  int64_t row_block = 0;
  Sym row_blocks;
  /// Blocks of rows begin at multiples of this.
  int64_t row_unit = 1;
  int64_t column_block = 0;
  Sym depth_block;

  bool packs_panels = true;
  /// Whether a task queues what its epilogue and the next task will need.
  bool looks_ahead = true;
};

MatmulSchedule choose_schedule(const MatmulProblem& problem, const Target& target, const Knobs& knobs);

/// The smallest multiple of `unit` that cuts `total` into as few pieces as `largest` does.
int64_t even_piece(int64_t total, int64_t largest, int64_t unit = 1);

/// How many columns go into panels. The rest are dot products.
Sym columns_in_panels(const Sym& columns, int lanes, int most_dots);

/// The tiling for packed weights that stream by.
Tiling tiling_for_streamed_weights(const Microkernel& largest, const WeightFormat& format, const Target& target,
                                   const Sym& rows, const Sym& columns, const Knobs& knobs);

/// How many rows of `row_bytes` each stay in level 2 beside such panels, in multiples of `unit`, and at least `fewest`.
int64_t resident_rows(const Target& target, const Sym& rows, int64_t row_bytes, int64_t unit, int64_t fewest,
                      const Knobs& knobs);

/// The `number`-th of `count` blocks of rows, which share the multiples of `unit` evenly.
Range even_block(Emitter& out, const Sym& number, const Sym& count, const Sym& rows, int64_t unit);

}  // namespace fusee::kernel
