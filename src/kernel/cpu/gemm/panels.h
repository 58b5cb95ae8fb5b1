#pragma once

#include "kernel/cpu/gemm/lookahead.h"
#include "kernel/cpu/gemm/tiles.h"

// The hooks on both sides of the register tiles: operands come in through their prologues, and results leave through
// the epilogue.

namespace fusee::kernel {

/// One matrix of a batch, seen with its dimensions in the order that a tile wants.
struct Slab {
  const Node* node = nullptr;
  Index batch;
  bool transposed = false;

  Index index(const Sym& row, const Sym& column) const;
  Sym rows() const { return node->sizes()[node->rank() - (transposed ? 1 : 2)]; }
  Sym columns() const { return node->sizes()[node->rank() - (transposed ? 2 : 1)]; }
};

struct StridedMatrix {
  Matrix matrix;
  Sym column_stride;
};

/// The slab's memory from an element on, if it is a plain strided view.
std::optional<StridedMatrix> in_memory(Emitter& out, const Slab& slab, const Sym& row, const Sym& column);

/// The elements between the starts of two packed panels. In those of i32, each holds the bf16 of two rows.
Sym panel_size(const Emitter& out, const Slab& slab, DType packed_as);
/// Copies some columns of a slab into panels, each of which holds `panel_width` columns of every row.
/// Their rows are `row_stride` apart, which may be less than the width if the columns are fewer.
void pack_panels(Emitter& out, const Slab& slab, const Range& columns, const Buffer& panels, const Sym& row_stride);

/// Has the `share`-th of `shares` parts of some columns fetched.
void fetch_columns(Emitter& out, Lookahead& lookahead, const Slab& slab, const Range& columns, const Sym& share = 0,
                   const Sym& shares = 1);
/// Has the memory fetched that `store_block` will read and write.
void fetch_for_store(Emitter& out, Lookahead& lookahead, const Slab& anchor, const Range& rows, const Range& columns);

/// Whether the group's result is contiguous along the slab's rows, so that `store_block` has to turn it.
bool stores_along_rows(const Emitter& out, const Slab& anchor);
/// Stores a block of the anchor's values, of at most `most_rows` rows, through the epilogue. Its rows are padded to
/// whole vectors.
void store_block(Emitter& out, const Slab& anchor, const Range& rows, const Range& columns, const Matrix& block,
                 const Sym& most_rows);

}  // namespace fusee::kernel
