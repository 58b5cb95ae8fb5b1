#include "kernel/cpu/gemm/contraction.h"

#include <algorithm>

namespace fusee::kernel {
namespace {

using Kind = Microkernel::Kind;

/// Whether a tile of this height would read rows that may not exist.
bool is_exact(const Tiling& tiling, int height) {
  return tiling.largest.kind != Kind::matrix_unit && height > most_row_pointers;
}

/// Calls `body` with the first of the ascending `choices` whose `limit` is at least `needed`, or else with the last.
void choose(Emitter& out, const Sym& needed, std::span<const int> choices, FunctionRef<int(std::span<const int>)> limit,
            FunctionRef<void(int)> body) {
  if (choices.size() == 1) return body(choices[0]);
  out.branch(
      out.is_less(limit(choices), needed), [&] { choose(out, needed, choices.subspan(1), limit, body); },
      [&] { body(choices[0]); });
}

class Contraction {
 public:
  Contraction(Emitter& out, const Tiling& tiling, const Block& block, const Prefetcher& prefetcher)
      : out_(out),
        tiling_(tiling),
        block_(block),
        prefetcher_(prefetcher),
        lanes_(tiling.width / tiling.largest.vectors) {}

  void for_each_tile(FunctionRef<void(const Sym&)> body) const {
    const int height = tiling_.height();
    const Sym rows = block_.rows.size();
    const Sym most = ceil_div(block_.rows.extent, height);
    if (!is_exact(tiling_, height) || tiling_.has_fixed_rows)
      return out_.loop({0, ceil_div(rows, height), most}, [&](const Sym& tile) { body(tile * height); });
    // What is left after the tall tiles may take two lower ones.
    const Sym in_tall_tiles = rows / height * height;
    out_.loop({0, rows / height + ceil_div(rows - in_tall_tiles, most_row_pointers), most + 1}, [&](const Sym& tile) {
      body(out_.bind(out_.value_of(min(tile * height, in_tall_tiles + most_row_pointers)), block_.rows.extent));
    });
  }

  void for_each_panel(FunctionRef<void(const Sym&)> body) const {
    out_.loop({0, ceil_div(block_.columns.size(), tiling_.width), ceil_div(block_.columns.extent, tiling_.width)},
              [&](const Sym& panel) { body(panel * tiling_.width); });
  }

  void multiply(const Sym& row, const StridedMatrix& rows, const Sym& column, const Panel& panel) const {
    const Sym vectors = ceil_div(block_.columns.size() - column, lanes_);
    const auto plain = [&] {
      if (tiling_.widths.empty()) return;
      choose(
          out_, vectors, tiling_.widths, [](std::span<const int> widths) { return widths[0]; },
          [&](int width) { call(tiling_.largest.kind, width, row, rows, column, panel); });
    };
    const auto folded = [&] {
      out_.loop({0, vectors, most_folded_vectors}, [&](const Sym& vector) {
        const Matrix steps{panel.matrix.buffer, panel.folded_offset + vector * tiling_.width, vectors * tiling_.width};
        call(Kind::folded, 1, row, rows, column + vector * lanes_, {steps});
      });
    };
    tiling_.folds ? out_.branch(out_.is_less(vectors, most_folded_vectors + 1), folded, plain) : plain();
  }

 private:
  void call(Kind kind, int vectors, const Sym& row, const StridedMatrix& rows, const Sym& column,
            const Panel& panel) const {
    const auto start = [&](const Matrix& matrix) { return out_.address(matrix.buffer, matrix.offset); };
    const auto bytes = [&](const Matrix& matrix, const Sym& elements) {
      return out_.value_of(elements * byte_size(matrix.buffer.dtype));
    };
    const Matrix& sums = block_.sums;
    const Value panel_start = start(panel.matrix);
    const TileArguments arguments{.rows = start(rows.matrix),
                                  .row_stride = bytes(rows.matrix, rows.matrix.stride),
                                  .depth_stride = bytes(rows.matrix, rows.column_stride),
                                  .row_count = out_.value_of(block_.rows.size() - row),
                                  .panel = panel_start,
                                  .panel_stride = bytes(panel.matrix, panel.matrix.stride),
                                  .scales = panel.scales.value_or(panel_start),
                                  .depth = out_.value_of(round_up(block_.depth, tiling_.largest.depth_per_step())),
                                  .cell = out_.integer(tiling_.largest.cell),
                                  .sums = out_.address(sums.buffer, sums.offset + row * sums.stride + column),
                                  .sums_stride = bytes(sums, sums.stride),
                                  .continues = out_.value_of(block_.continues),
                                  .prefetcher = prefetcher_.state()};
    with_height(out_, tiling_, block_.rows.size() - row, [&](int height) {
      Microkernel kernel = tiling_.largest;
      kernel.kind = kind;
      kernel.rows = height;
      kernel.vectors = vectors;
      kernel.rows_are_contiguous = rows.column_stride == 1;
      if (height == tiling_.height())
        kernel.bursts = (kernel.bursts + tiling_.sharing_tiles - 1) / tiling_.sharing_tiles;
      call_microkernel(out_, kernel, arguments);
    });
  }

  Emitter& out_;
  const Tiling& tiling_;
  const Block& block_;
  const Prefetcher& prefetcher_;
  /// The columns for each of a tile's vectors.
  const int lanes_;
};

std::vector<int> heights_for(const Microkernel& largest, const Sym& rows) {
  constexpr int matrix_register_rows = 16;
  std::vector<int> heights;
  if (largest.kind == Kind::matrix_unit) {
    heights = {matrix_register_rows};
  } else if (rows.is_constant()) {
    heights = {static_cast<int>(rows.constant() % largest.rows)};
  } else {
    const bool is_wide = largest.vectors > 2 && largest.kind != Kind::integers && largest.part_vectors == 0;
    for (int height = is_wide ? 4 : 1; height < largest.rows; height *= 2) heights.push_back(height);
  }
  std::erase_if(heights, [&](int height) { return height == 0 || height >= largest.rows; });
  heights.push_back(largest.rows);
  while (heights.size() > 1 && proves_at_most(rows, heights.end()[-2])) heights.pop_back();
  return heights;
}

}  // namespace

Tiling::Tiling(const Microkernel& largest, const Target& target, const Sym& rows, const Sym& columns)
    : largest(largest), heights(heights_for(largest, rows)), has_fixed_rows(rows.is_constant()) {
  const int lanes = largest.kind == Kind::dot_products ? 1 : target.lanes(largest.sums);
  width = largest.vectors * lanes;
  this->largest.rows = heights.back();
  if (largest.kind == Kind::matrix_unit && largest.row_dtype == DType::bf16)
    this->largest.interleaved_rows = heights.back();
  const Sym total = ceil_div(columns, lanes);
  for (int count = 1; count <= largest.vectors; ++count) {
    const bool is_whole = count == largest.vectors;
    if (largest.kind != Kind::outer_products ? is_whole
                                             : !total.is_constant() || count == total.constant() % largest.vectors ||
                                                   (is_whole && total.constant() >= count))
      widths.push_back(count);
  }
}

Sym Tiling::rows_written(const Sym& rows) const {
  // AMX hands over its integers in the place of the next tile.
  if (largest.kind == Kind::matrix_unit && largest.cell > 0) return round_up(rows, height()) + height();
  return round_up(rows, height()) + (is_exact(*this, height()) ? most_row_pointers : 0);
}

Sym Tiling::work(const Sym& rows, const Sym& columns, const Sym& depth) const {
  const Sym vectors = ceil_div(columns, largest.kind == Kind::dot_products ? width : width / largest.vectors);
  return rows * vectors * ceil_div(depth, depth_per_turn);
}

Microkernel wide_tile(const Target& target, DType dtype) {
  return {.sums = dtype, .row_dtype = dtype, .panel_dtype = dtype, .rows = 6, .vectors = target.vector_registers / 8};
}

Microkernel tall_tile(const Target& target) { return {.rows = target.vector_registers == 32 ? 12 : 6, .vectors = 2}; }

Microkernel stored_panel_tile(const Target& target, const WeightFormat& format) {
  const bool is_widened = format.bits < 32;
  // Beside the sums, the registers hold a part's words and what they are widened to.
  const int rows = target.lanes() == 16 ? 12 : is_widened ? 5 : 6;
  const Microkernel tile{.format = is_widened ? &format : nullptr,
                         .rows = rows,
                         .vectors = WeightFormat::panel_width / target.lanes(),
                         .part_vectors = std::max(static_cast<int>(line_bytes) / target.vector_bytes, 2)};
  return format.bits == 16 && target.bf16_pairs != Target::Bf16Pairs::none ? in_pairs(tile) : tile;
}

Microkernel integer_tile(const Target& target, const WeightFormat& format, int cell, bool is_widened) {
  const bool reads_bytes = format.bits == 8 || is_widened;
  // Without dot products of bytes, registers also hold the products on their way to the sums.
  const bool has_dots = target.byte_dots != Target::ByteDots::none && target.byte_dots != Target::ByteDots::pairs;
  // With up to 16 sums, the core scales one cell's while it multiplies the next; with 24, that costs a fifth of the
  // speed. But narrow weights are unpacked for each tile, which should then be tall.
  int rows = has_dots && reads_bytes ? 6 : 4;
  if (target.lanes() == 16) rows = !reads_bytes ? (has_dots ? 12 : 10) : is_widened ? 6 : 8;
  // A tall tile shares the zipping of the weights among more rows.
  if (target.has_byte_matrices) rows = 10;
  return {.kind = Kind::integers,
          .row_dtype = DType::i32,
          .format = &format,
          .rows = rows,
          .vectors = WeightFormat::panel_width / target.lanes(),
          .cell = cell,
          .is_widened = is_widened};
}

Microkernel on_bytes(Microkernel tile, DType rows) {
  tile.sums = DType::i32;
  tile.row_dtype = rows;
  return tile;
}

Microkernel in_pairs(Microkernel tile) {
  tile.row_dtype = DType::bf16;
  tile.format = &weight_format("bf16");
  return tile;
}

Microkernel matrix_tile() { return in_pairs({.kind = Kind::matrix_unit, .rows = 32, .vectors = 2}); }

Microkernel matrix_tile(const WeightFormat& format, int cell) {
  return {.kind = Kind::matrix_unit,
          .row_dtype = DType::i32,
          .format = &format,
          .rows = 32,
          .vectors = 2,
          .cell = cell,
          .is_widened = format.bits < 8};
}

void with_height(Emitter& out, const Tiling& tiling, const Sym& remaining, FunctionRef<void(int)> body) {
  const auto limit = [&](std::span<const int> heights) {
    return is_exact(tiling, heights[1]) ? heights[1] - 1 : heights[0];
  };
  choose(out, remaining, tiling.heights, limit, body);
}

void contract(Emitter& out, const Tiling& tiling, const Block& block, FunctionRef<StridedMatrix(const Sym&)> rows_from,
              FunctionRef<Panel(const Sym&)> panel_from, const Prefetcher& prefetcher) {
  const Contraction loops(out, tiling, block, prefetcher);
  if (tiling.streams_panels) {
    loops.for_each_panel([&](const Sym& column) {
      const Panel panel = panel_from(column);
      loops.for_each_tile([&](const Sym& row) { loops.multiply(row, rows_from(row), column, panel); });
    });
  } else {
    loops.for_each_tile([&](const Sym& row) {
      const StridedMatrix rows = rows_from(row);
      loops.for_each_panel([&](const Sym& column) { loops.multiply(row, rows, column, panel_from(column)); });
    });
  }
}

}  // namespace fusee::kernel
