#pragma once

#include "kernel/gpu/block.h"

namespace fusee::kernel::simt {

/// One matrix out of a node's last two dimensions.
struct MatrixOperand {
  const Node* node = nullptr;
  Index batch;
  /// Its rows are the node's last dimension.
  bool is_turned = false;

  const Sym& rows() const { return node->sizes()[node->rank() - (is_turned ? 1 : 2)]; }
  const Sym& columns() const { return node->sizes()[node->rank() - (is_turned ? 2 : 1)]; }
  Index index(const Sym& row, const Sym& column) const;
};

/// What a `SharedTile` of this node holds. fp8 becomes f16, which has all of its values, and tensor cores.
DType tile_dtype(const Node* node);

/// Whether a `SharedTile` of this node would copy it in the background.
bool is_copied_whole(const Node* node);

/// Part of a matrix in shared memory, in one or more stages, with zeros for what lies past the matrix's edges.
///
/// It keeps the order that the matrix has in global memory, so that 16 bytes move at a time. Those pieces are swizzled:
/// eight neighbouring lines have the same piece in eight different banks.
class SharedTile {
 public:
  /// `rows` and `columns` are multiples of 16 bytes' worth of elements, and of 8. `memory` has room for `bytes(...)`.
  SharedTile(Block& out, MatrixOperand operand, int rows, int columns, Value memory);

  static int64_t bytes_per_stage(DType dtype, int rows, int columns) { return byte_size(dtype) * rows * columns; }

  /// Whether `fill` only starts copies, which `commit_copies` and `await_copies` then see to.
  bool copies_in_background() const { return is_direct_; }
  /// All of the block's threads bring in the part that starts at this row and column, which are multiples of the
  /// tile's sizes and may lie past the edges. Readers wait for the copies, and then at a barrier.
  void fill(Value stage, const Sym& first_row, const Sym& first_column) const;
  /// Before `await_predecessor`, has each thread fetch its first piece of that part into the level 2 cache. Otherwise
  /// the device's compiler puts off reading parameters and working out addresses until after the wait.
  void prepare(const Sym& first_row, const Sym& first_column) const;

  /// So many elements along a row. `count` divides `column`, and is at most 16 bytes' worth. Positions are i32.
  Value read(Value stage, Value row, Value column, int count) const;

  /// The 16 x 16 elements from a row and a column that are multiples of 16, as the left operand of `multiply_*`.
  Value left_fragment(Value stage, Value row, Value column) const;
  /// The same elements as two right operands, for a product with the transpose of rows 0-7 (lanes 0 and 1) and with
  /// that of rows 8-15 (lanes 2 and 3).
  Value right_fragments(Value stage, Value row, Value column) const;

 private:
  Value place(Value stage, Value line, Value piece) const;
  Value fragments(Value stage, Value row, Value column, int row_bit, int column_bit) const;

  Block& out_;
  MatrixOperand operand_;
  Value memory_;
  DType dtype_;
  /// The elements in a piece of 16 bytes.
  int piece_;
  /// Whether a line in shared memory is a row, or else a column.
  bool lines_are_rows_ = true;
  bool is_direct_ = false;
  int lines_ = 0;
  int pieces_per_line_ = 0;
};

/// `sums` (4 lanes of f32) plus a warp's product of a left fragment and right operand 0 or 1 of `right`. A thread holds
/// row `lane / 4` in lanes 0 and 1, the row 8 below in lanes 2 and 3, and columns `lane % 4 * 2` and the next.
Value multiply_fragments(DType dtype, Value left, Value right, int which, Value sums);

}  // namespace fusee::kernel::simt
