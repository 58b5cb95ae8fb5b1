#pragma once

#include "kernel/gpu/matmul_schedule.h"
#include "kernel/gpu/shared_tile.h"

namespace fusee::kernel::simt {

/// A thread's share of the sums of a block's product, in registers.
class TileProduct {
 public:
  TileProduct(Block& out, const MatmulSchedule& schedule, DType dtype);

  /// Adds one stage of `left` times the transpose of `right`.
  void add(const SharedTile& left, const SharedTile& right, Value stage) const;
  /// Writes them as [depth workers, rows, sums_pitch].
  void write(const Buffer& sums) const;

 private:
  void add_fragments(const SharedTile& left, const SharedTile& right, Value stage) const;
  void add_elements(const SharedTile& left, const SharedTile& right, Value stage) const;
  Value as_i32(const Sym& position) const { return cast(out_.position_of(position), DType::i32); }
  const Variable& sum(int row, int column) const { return sums_[row * columns_ + column]; }

  Block& out_;
  const MatmulSchedule& schedule_;
  const DType dtype_;
  /// The worker's place along the depth, the rows and the columns, and the thread's within the worker.
  Index worker_;
  /// The sums as a grid: of fragments of 16 x 8, or of elements that are as far apart as there are workers.
  int rows_ = 0;
  int columns_ = 0;
  std::vector<Variable> sums_;
};

}  // namespace fusee::kernel::simt
