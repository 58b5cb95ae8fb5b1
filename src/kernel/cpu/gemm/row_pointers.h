#pragma once

#include "kernel/cpu/gemm/microkernel.h"

namespace fusee::kernel {

/// The addresses of a tile's rows, as it moves along the depth.
class RowPointers {
 public:
  RowPointers(const TileArguments& in, int rows) : stride_(in.row_stride), position_(stride_.like(0)) {
    for (int row = 0; rows <= most_row_pointers && row < rows; ++row)
      starts_.push_back(advance(in.rows, smaller(stride_.like(row), in.row_count + -1) * stride_));
    for (int row = 0; starts_.empty() && row < rows; row += rows_per_base)
      bases_.emplace_back(advance(in.rows, stride_ * row));
  }

  Value at(int row) const {
    if (bases_.empty()) return advance(starts_[row], position_.get());
    const Value base = bases_[row / rows_per_base].get();
    return row % rows_per_base == 0 ? base : advance(base, row % rows_per_base == 1 ? stride_ : stride_ << 1);
  }

  void move(Value bytes) const {
    position_.set(position_.get() + bytes);
    for (const Variable& base : bases_) base.set(advance(base.get(), bytes));
  }

 private:
  /// x86 has too few registers for a tall tile's rows, but an address can add once or twice the stride to a base.
  static constexpr int rows_per_base = 3;

  Value stride_;
  Variable position_;
  std::vector<Value> starts_;
  std::vector<Variable> bases_;
};

}  // namespace fusee::kernel
