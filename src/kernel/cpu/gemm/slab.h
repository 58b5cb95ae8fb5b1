// The matrices of the graph as the contraction core sees them, and the way out for its sums: the epilogue.
#pragma once

#include "kernel/cpu/gemm/prefetcher.h"
#include "kernel/cpu/transpose.h"

namespace fusee::kernel {

/// One matrix of a batch, seen with its dimensions in the order that a tile wants.
struct Slab {
  const Node* node = nullptr;
  Index batch;
  bool transposed = false;
  /// The node's row, before any transposition, from which the slab counts.
  Sym first = 0;

  Index index(const Sym& row, const Sym& column) const;
  Sym rows() const { return node->sizes()[node->rank() - (transposed ? 1 : 2)]; }
  Sym columns() const { return node->sizes()[node->rank() - (transposed ? 2 : 1)]; }
  DType dtype() const { return node->type.dtype; }
};

struct StridedMatrix {
  Matrix matrix;
  Sym column_stride;
};

/// The slab's memory from an element on, if it is a plain strided view.
std::optional<StridedMatrix> in_memory(Emitter& out, const Slab& slab, const Sym& row = 0, const Sym& column = 0);

/// Queues the memory that `store_block` will read and write.
void prefetch_for_store(Emitter& out, Prefetcher& prefetcher, const Slab& anchor, const Range& rows,
                        const Range& columns);

/// Whether the group's result is contiguous along the slab's rows, so that `store_block` has to turn it.
bool stores_along_rows(const Emitter& out, const Slab& anchor);
/// Stores a block of the anchor's values, of at most `most_rows` rows, through the epilogue. Its rows are padded to
/// whole vectors.
void store_block(Emitter& out, const Slab& anchor, const Range& rows, const Range& columns, const Matrix& block,
                 const Sym& most_rows);

}  // namespace fusee::kernel
