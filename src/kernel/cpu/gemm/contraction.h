// The loops around the microkernels, for one block of a product. One operand is resident: it stays in level 2, and is
// read again for each piece of the other, which streams by once.
#pragma once

#include "kernel/cpu/gemm/microkernel.h"
#include "kernel/cpu/gemm/slab.h"

namespace fusee::kernel {

/// The register tiles that cover a product.
struct Tiling {
  /// Generates those that occur in a product of this size, up to `largest`.
  Tiling(const Microkernel& largest, const Target& target, const Sym& rows, const Sym& columns);
  Tiling() = default;

  Microkernel largest;
  /// The columns of a panel: as many as the largest tile covers.
  int width = 0;
  /// The numbers of rows and of vectors that tiles are generated for, in ascending order.
  std::vector<int> heights;
  std::vector<int> widths;
  /// If so, one of those heights is exactly what the tallest leaves over.
  bool has_fixed_rows = false;
  /// Whether the panels stream by. Otherwise the rows do, a tile's at a time.
  bool streams_panels = false;
  /// Whether a last panel of up to `most_folded_vectors` is folded.
  bool folds = false;
  /// So many of the tallest tiles are expected to share the prefetching of a piece.
  int sharing_tiles = 1;

  int height() const { return largest.rows; }
  /// The rows of sums that the tiles may write for a block of so many.
  Sym rows_written(const Sym& rows) const;
  /// What the prefetcher paces its stream by.
  Sym work(const Sym& rows, const Sym& columns, const Sym& depth) const;
};

inline constexpr int most_folded_vectors = 2;

/// 6 rows of 4 vectors are 24 sums, which with 4 loads and a broadcast fit 32 registers. With 16, it is 2 vectors.
Microkernel wide_tile(const Target& target, DType dtype);
/// Half as wide and twice as tall where registers allow, so that panels pass by half as often.
Microkernel tall_tile(const Target& target);
/// For a whole panel of frozen weights in a format of floats. Each pass reads whole cache lines of it.
Microkernel stored_panel_tile(const Target& target, const WeightFormat& format);
/// For cells of so many values, and a whole panel.
Microkernel integer_tile(const Target& target, const WeightFormat& format, int cell, bool is_widened = false);
/// The same tile of integers for rows of plain bytes, and exact sums.
Microkernel on_bytes(Microkernel tile, DType rows);

/// The same tile on pairs of bf16.
Microkernel in_pairs(Microkernel tile);
/// AMX's, of 2 x 2 registers, for bf16 and for integers.
Microkernel matrix_tile();
Microkernel matrix_tile(const WeightFormat& format, int cell);

struct Block {
  Range rows;
  Range columns;
  Sym depth;
  /// For the block's first row and column.
  Matrix sums;
  /// If not 0, the products are added to what `sums` holds.
  Sym continues;
};

/// A panel from the block's first step along the depth on.
struct Panel {
  Matrix matrix;
  std::optional<Value> scales;
  /// Where that step lies if the panel is folded.
  Sym folded_offset;
};

/// Each of the two functions is called once for each piece of its operand, and may prepare that piece first. They get
/// the distance from the block's first row or column.
void contract(Emitter& out, const Tiling& tiling, const Block& block, FunctionRef<StridedMatrix(const Sym&)> rows_from,
              FunctionRef<Panel(const Sym&)> panel_from, const Prefetcher& prefetcher);

/// Calls `body` with the height of the tile for the next rows, of which `remaining` are left.
void with_height(Emitter& out, const Tiling& tiling, const Sym& remaining, FunctionRef<void(int)> body);

}  // namespace fusee::kernel
