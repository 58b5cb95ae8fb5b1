#pragma once

#include "kernel/packed_tiles.h"
#include "kernel/tiles.h"

namespace fusee::kernel {

/// The activations' side of products with packed weights. They are cut into blocks of rows, which a thread lays out as
/// cells in its scratch memory. There may be several `layers` of them, each for weights of its own.
class PackedRows {
 public:
  PackedRows(Emitter& out, const WeightFormat& format, const Sym& rows, const Sym& depth, int layers = 1);

  const PackedTiles tiles;
  const int64_t groups;
  /// Of one layer of one panel.
  const int64_t panel_bytes;

  const Sym& block_count() const { return block_count_; }
  /// In whole tiles.
  const Sym& most_rows() const { return most_rows_; }
  Range block(const Sym& number);

  /// Gives `body` the number of each row of cells, and the row that it holds.
  void for_each_row(const Range& block, FunctionRef<void(const Sym& number, const Sym& row)> body);
  Value cell(const Sym& number, const Sym& group, const Sym& layer = 0);

  /// Multiplies a block's rows by the panel at `words`, and fetches what follows that. It writes whole tiles.
  void multiply(const Range& block, Value words, Value scales, const Matrix& result, const Sym& layer = 0);

 private:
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
