#pragma once

#include "kernel/cpu/gemm/contraction.h"

namespace fusee::kernel {

/// How the broadcast operand gets to the tiles.
enum class RowPacking : uint8_t {
  in_place,
  /// Copied row by row, in the tiles' dtype. For a convolution that is im2col.
  by_rows,
  /// The same for rows that lie side by side, which they then do in the copy too.
  side_by_side,
  /// As that, with two steps of the depth in each word, for products of pairs.
  pairs_side_by_side,
  /// For AMX in bf16: see `Microkernel::interleaved_rows`.
  interleaved,
  /// Floats become cells on the way.
  quantized,
};

RowPacking row_packing_for(Emitter& out, const Slab& slab, const Tiling& tiling);

/// The operand of a product whose elements are broadcast: where it lies, or packed into a thread's scratch memory
/// through its prologue.
class RowOperand {
 public:
  /// It holds up to `most_rows` rows, and `most_depth` elements of each.
  RowOperand(Emitter& out, Slab slab, const Tiling& tiling, const Sym& most_rows, const Sym& most_depth);

  /// Replaces what it held. It does nothing for rows that are read in place. A block of the depth begins at a
  /// multiple of a vector, of a group or of a run. Cells come in whole rows, whatever `depth` is.
  void pack(const Range& rows, const Range& depth);
  /// From an element on, given the first row and the first step of the depth that were packed.
  StridedMatrix from(const Sym& row, const Sym& k, const Sym& first_row, const Sym& first_k) const;

 private:
  void pack_by_rows(const Range& rows, const Range& depth);
  void copy_inner_window(const Sym& row, int64_t run, const Sym& start);
  void pack_side_by_side(const Range& rows, const Range& depth);
  void pack_pairs_side_by_side(const Range& rows, const Range& depth);
  void pack_interleaved(const Range& rows, const Range& depth);

  Emitter& out_;
  const Slab slab_;
  const RowPacking packing_;
  const Tiling& tiling_;
  Matrix packed_;
};

/// Writes some of a row's elements in the buffer's dtype, the first at `offset`, and fills the last vector with zeros.
void copy_row(Emitter& out, const Slab& slab, const Sym& row, const Range& depth, const Buffer& to, const Sym& offset);

/// How many neighbours along the depth one vector loop can read: a window's channels, or whole rows of its taps where
/// those follow one another in memory.
Sym run_length(const Slab& slab);

/// At least `length` elements, in an odd number of cache lines, so that rows so far apart fall into different sets.
Sym padded_row(const Sym& length, DType dtype);

}  // namespace fusee::kernel
