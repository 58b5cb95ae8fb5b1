#pragma once

#include "kernel/cpu/gemm/packed_tiles.h"
#include "kernel/cpu/gemm/tiles.h"

namespace fusee::kernel {

/// A place in packed weights.
struct StoredPanel {
  const WeightFormat& format;
  Value all_words;
  Sym offset;
  PackedPanel pointers;
};

/// The activations' side of products with packed weights. They are cut into blocks of rows, which a thread lays out as
/// cells in its scratch memory. There may be several `layers` of them, each for weights of its own.
class PackedRows {
 public:
  PackedRows(Emitter& out, PackedTiles kind, const Sym& rows, const Sym& depth, const Knobs& knobs, int layers = 1);

  const PackedTiles tiles;
  const int64_t groups;

  const Sym& block_count() const { return block_count_; }
  /// In whole tiles.
  const Sym& most_rows() const { return most_rows_; }
  Range block(const Sym& number);

  /// Gives `body` the number of each row of cells, and the row that it holds.
  void for_each_row(const Range& block, FunctionRef<void(const Sym& number, const Sym& row)> body);
  Value cell(const Sym& number, const Sym& group, const Sym& layer = 0);

  /// Gives `body` the number of each of a block's tiles, and its rows.
  void for_each_tile(const Range& block, FunctionRef<void(const Sym& tile, const Range& rows)> body);
  /// Multiplies a tile by a panel, and writes the whole tile. It fetches its share of what follows `source`, which is
  /// where that panel lies, or what it was widened from.
  void multiply(const Range& block, const Sym& tile, const PackedPanel& panel, const StoredPanel& source,
                const Matrix& result, const Sym& layer = 0);
  /// Fetches what the tiles would have, had they worked on the panels before this one.
  void start_fetching(const Range& block, const StoredPanel& first);

 private:
  int64_t bytes_of(const StoredPanel& panel) const;
  Sym lead(const Range& block, const StoredPanel& panel) const;
  void with_height(const Sym& needed, FunctionRef<void(int)> body, size_t choice = 0);

  Emitter& out_;
  const Sym rows_;
  const int height_;
  const int64_t tile_bytes_;
  Sym block_count_;
  Sym most_rows_;
  Sym layer_bytes_;
  Buffer cells_;
};

}  // namespace fusee::kernel
