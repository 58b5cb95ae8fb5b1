// The operand of a product whose columns lie along the lanes. A panel holds as many of them as one tile covers, for
// every step along the depth.
#pragma once

#include "kernel/cpu/gemm/contraction.h"

namespace fusee::kernel {

/// Queues the `share`-th of `shares` parts of some columns.
void prefetch_columns(Emitter& out, Prefetcher& prefetcher, const Slab& slab, const Range& columns,
                      const Sym& share = 0, const Sym& shares = 1);

/// Panels that a thread packs into its scratch memory, through the operand's prologue.
class PackedPanels {
 public:
  PackedPanels(Emitter& out, const Tiling& tiling, const Sym& most_columns, const Sym& depth);

  void pack(const Slab& slab, const Range& columns);
  /// The panel that begins `column` after the first of `count` packed ones, from step `k` on.
  Panel from(const Sym& k, const Sym& column, const Sym& count) const;

 private:
  void copy(const Slab& slab, const Range& columns, const Sym& stride);
  void transpose_taps(const Matrix& from, const Sym& taps, const Sym& columns, const Matrix& panel);
  void fold_last(const Sym& columns, const Sym& stride);
  Sym last_vectors(const Sym& columns) const { return ceil_div(columns % tiling_.width, lanes_); }

  Emitter& out_;
  const Tiling& tiling_;
  const int lanes_;
  /// Two, for pairs of bf16.
  const int depth_per_row_;
  /// Of a panel.
  const Sym rows_;
  /// The elements from one panel to the next.
  const Sym size_;
  Buffer buffer_;
};

/// Frozen weights, which were packed when the model was loaded.
class StoredPanels {
 public:
  StoredPanels(Emitter& out, const Node& words, const Node* scales, const WeightFormat& format);
  StoredPanels(Emitter& out, const Node& packed_matmul);

  /// The panel that begins at `column`, from step `k` on. If the tiles ask for that, narrow integers are widened first.
  Panel from(const Tiling& tiling, const Sym& k, const Sym& column) const;

  /// Fetches the scales that the tiles, which fetch them a panel ahead, need first from this column on.
  void fetch_first_scales(const Sym& column) const;

  Value base() const { return words_.base; }
  /// Where that place lies in the words, and the size of so many steps and columns.
  Sym byte_offset(const Sym& k, const Sym& column) const;
  Sym bytes(const Sym& depth, const Sym& columns) const;

 private:
  Emitter& out_;
  const WeightFormat& format_;
  const Buffer words_;
  const Node* scales_;
  const Shape sizes_;
};

}  // namespace fusee::kernel
