// The microkernels that matmul, convolution, Winograd and attention spend their time in. Each computes one register
// tile: sums[row, column] = the sum over k of rows[row, k] * panel[k, column]. Elements of `rows` are broadcast, and
// the lanes run along the panel's columns. They take their strides as arguments, so a program compiles each of them
// once.
#pragma once

#include <algorithm>

#include "graph/weight_format.h"
#include "kernel/cpu/gemm/prefetcher.h"

namespace fusee::kernel {

struct Microkernel {
  enum class Kind : uint8_t {
    outer_products,
    /// A tile of one vector has more loads than multiplications. Folded, its lanes hold `fold` steps of k for a quarter
    /// of the columns each, which makes it a tile of four vectors.
    folded,
    /// For columns too few to fill a vector: the lanes run along k, and the panel has a padded row for each column.
    dot_products,
    /// Cells of activations times the codes of an integer format, with sums in 32 bits over each cell. Without cells,
    /// rows of plain bytes times others, with exact sums over the whole depth.
    integers,
    /// AMX, on bf16 or on such integers.
    matrix_unit,
  };

  Kind kind = Kind::outer_products;
  DType sums = DType::f32;
  /// What the rows hold. Outer products multiply bf16 in pairs, and dot products widen whatever they load.
  DType row_dtype = DType::f32;
  /// If the panel has no format, its elements are of this dtype, and are widened as they are loaded.
  DType panel_dtype = DType::f32;
  const WeightFormat* format = nullptr;
  int rows = 0;
  /// For dot products, the columns.
  int vectors = 0;
  bool rows_are_contiguous = true;
  /// AMX reads bf16 interleaved: for each group of the depth, a piece of each of so many rows.
  int interleaved_rows = 0;
  /// For integers, the values in a cell. It is an argument, and no part of the code.
  int cell = 0;
  /// Whether narrow integers reach it as bytes, since the panel was widened for all its tiles.
  bool is_widened = false;
  /// Whether floats are added one after the other, so that a tile's height changes no bit.
  bool sums_in_order = false;
  /// A call that continues starts from the stored sums, instead of adding its own to them at the end.
  bool resumes_sums = false;
  /// How many bursts of the prefetcher's stream it fetches in a turn.
  int bursts = 0;
  /// If not 0, outer products pass over the depth once for each part of so many vectors, unless all fit the registers.
  int part_vectors = 0;

  int vectors_per_pass() const {
    return part_vectors == 0 || rows * vectors <= 8 ? vectors : std::min(part_vectors, vectors);
  }
  /// How many values of k each row of the panel stands for.
  int depth_per_step() const;
  /// How many it passes between two turns of the prefetcher.
  int depth_per_fetch() const {
    return kind == Kind::integers || kind == Kind::matrix_unit ? WeightFormat::group : depth_per_turn;
  }
};

inline constexpr int fold = 4;
/// A tile of up to so many rows has a pointer for each, and so can stand in for a lower one. A taller one is exact.
inline constexpr int most_row_pointers = 8;
/// With fewer rows a tile waits for its weights, and there is little for an epilogue to fetch.
inline constexpr int fewest_rows_for_queue = 3;

/// Every member is a pointer or an i64, and strides are in bytes.
struct TileArguments {
  Value rows;
  Value row_stride;
  Value depth_stride;
  /// How many of the tile's rows exist. It may write the sums of the others too.
  Value row_count;
  Value panel;
  Value panel_stride;
  /// Those of the panel, if its format has any.
  Value scales;
  /// A multiple of `depth_per_step`.
  Value depth;
  Value cell;
  Value sums;
  Value sums_stride;
  /// If not 0, the products are added to what `sums` holds. Not for integers.
  Value continues;
  Value prefetcher;

  static TileArguments parameters_of(Builder& out);
  Value sums_at(int row, int64_t bytes) const { return advance(advance(sums, sums_stride * row), bytes); }
};

void call_microkernel(Emitter& out, const Microkernel& kernel, const TileArguments& arguments);

/// `dot_pairs`, or its emulation if the target asks for that.
Value add_pairs(const Target& target, Value a, Value b, Value sums);

// The bodies of each kind.
void emit_outer_products(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in);
void emit_dot_products(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in);
void emit_integer_tile(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in);
void emit_matrix_tile(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in);

}  // namespace fusee::kernel
