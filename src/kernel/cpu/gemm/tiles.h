#pragma once

#include "kernel/cpu/emitter.h"

// The register tiles that matmul, convolution and attention spend their time in. They take their strides as arguments,
// so a program compiles each of them once.

namespace fusee::kernel {

/// 6 rows of 4 vectors are 24 accumulators, which with 4 loads and a broadcast fit 32 registers. With 16, it is 2
/// vectors.
inline constexpr int tile_rows = 6;
inline int tile_vectors(const Target& target) { return target.vector_registers / 8; }
/// The columns of a panel: as many as one tile covers.
inline int panel_width(const Target& target, DType dtype) { return tile_vectors(target) * target.lanes(dtype); }

/// Part of a buffer whose rows are `stride` elements apart.
struct Matrix {
  Buffer buffer;
  Sym offset;
  Sym stride;
};

/// result[row, column] = sum over k of broadcast[row, k] * panel[k, column], for up to `tile_rows` rows.
/// It may write all `tile_rows` rows of the result. A panel in half precision or fp8 is widened as it is loaded. A
/// panel of i32 holds pairs of bf16, for two values of k in each step of `depth`, and `broadcast` is then bf16.
struct TileProduct {
  Matrix broadcast;
  /// Between elements of one row of `broadcast`.
  Sym depth_stride;
  Matrix panel;
  Matrix result;
  Sym rows;
  Sym depth;
  /// If not 0, the sums are added to what `result` holds.
  Sym continues;
  /// A Lookahead's state, and the bytes from `broadcast` to the rows to fetch, or 0.
  Value lookahead;
  Sym fetch_distance;
  /// If `broadcast` is a widened copy, the distance counts from here instead.
  std::optional<Matrix> original;
};

/// The numbers of rows and of vectors that tiles are generated for, in ascending order.
struct TileShapes {
  std::vector<int> rows;
  std::vector<int> vectors;
};

/// The shapes that occur in a product of this size.
TileShapes tile_shapes(const Target& target, DType dtype, const Sym& rows, const Sym& columns);

/// `dot_pairs`, or its emulation if the target asks for that.
Value add_pairs(const Target& target, Value a, Value b, Value sums);

/// Multiplies by a panel of `columns` columns, with the smallest tile that covers them.
void multiply_panel(Emitter& out, const TileProduct& product, const Sym& columns, const TileShapes& shapes);

/// A tile of one vector has more loads than multiplications. Folded, its lanes hold `fold` steps of k for a quarter of
/// the columns each, which makes it a tile of four vectors. `depth_stride` is 1, and the depth a multiple of `fold`.
inline constexpr int fold = 4;
inline constexpr int most_folded_vectors = 2;
/// Rearranges a panel's first `vectors` vectors: row r * `vectors` + v then holds vector v of rows 4r to 4r + 3.
void fold_panel(Emitter& out, const Matrix& panel, const Sym& depth, const Sym& vectors);
void multiply_folded(Emitter& out, const TileProduct& product);

/// For columns too few to fill a vector: dot products, with the lanes along k. `panel` has a row per column, padded
/// with zeros to whole vectors, and `depth_stride` is 1. `broadcast` is widened as it is loaded.
void multiply_by_dots(Emitter& out, const TileProduct& product, int columns);

/// to[column, row] = from[row, column]. It writes whole blocks of a vector's lanes squared. Half precision and fp8 are
/// widened to f32, or moved in pairs if `to` is i32: `columns` then counts those.
void transpose(Emitter& out, const Matrix& from, const Matrix& to, const Sym& rows, const Sym& columns);

}  // namespace fusee::kernel
