// A task is a block of rows times a few panels of packed weights. Each thread lays out the block's activations once,
// and quantises them if the weights are integers. A matrix unit takes those widened to bf16 instead.
#include <algorithm>

#include "kernel/cpu/gemm/matrix_tiles.h"
#include "kernel/cpu/gemm/packed_rows.h"
#include "kernel/cpu/templates.h"

namespace fusee::kernel {
namespace {

/// Reading this much from memory takes a microsecond or two.
constexpr int64_t weights_per_task = 16 << 10;
/// An epilogue should write whole lines.
constexpr int64_t fewest_columns = 32;
constexpr int64_t cache_line = 64;

class PackedMatmul {
 public:
  explicit PackedMatmul(Emitter& out)
      : out_(out),
        anchor_(*out.group.anchor),
        format_(weight_format(anchor_.format())),
        rows_(anchor_.sizes()[0]),
        columns_(anchor_.sizes()[1]),
        depth_(anchor_.operands[0]->sizes()[1]),
        width_(format_.width(out.target.lanes())) {
    require(anchor_.operands[1]->sizes()[2] == width_, "the weights were packed for another processor");
    const int64_t panel_bytes = anchor_.operands[1]->sizes()[1].constant() * width_ * byte_size(DType::i32);
    const int64_t usual =
        std::max<int64_t>(weights_per_task * width_ / panel_bytes / fewest_columns, 1) * fewest_columns;
    column_block_ = out.group.knobs.pick("columns", usual, {2 * usual, 4 * usual, 8 * usual});
  }

  void emit() {
    const Knobs& knobs = out_.group.knobs;
    const int64_t fewest = fewest_matrix_rows(format_);
    const bool suits_matrix_unit = out_.target.has_matrix_unit && (format_.is_integer() || format_.bits == 16);
    if (!suits_matrix_unit || proves_at_most(rows_, fewest - 1)) {
      PackedRows cells(out_, {format_, out_.target, rows_, knobs}, rows_, depth_, knobs);
      return run_task(cells, cells.block(take_task(cells)));
    }
    PackedRows many(out_, PackedTiles::for_matrix_unit(out_.target, rows_), rows_, depth_, knobs);
    const Range block = many.block(take_task(many));
    const auto with_many = [&] { with_matrix_unit(out_, [&] { run_task(many, block); }); };
    if (proves_at_most(fewest, rows_)) return with_many();
    const Sym few_rows = min(rows_, fewest - 1);
    PackedTiles low(format_, out_.target, few_rows, {});
    while (low.heights.end()[-2] >= fewest - 1) low.heights.pop_back();
    PackedRows few(out_, low, few_rows, depth_, {});
    out_.branch(out_.is_less(rows_, fewest), [&] { run_task(few, {0, few_rows, rows_}); }, with_many);
  }

 private:
  /// Returns the number of its block of rows.
  Sym take_task(const PackedRows& cells) {
    task_ = out_.task_in({cells.block_count(), ceil_div(columns_, column_block_)});
    return task_[0];
  }

  void run_task(PackedRows& cells, const Range& block) {
    const int width = cells.tiles.width;
    const Buffer sums = out_.scratch(DType::f32, int64_t{cells.tiles.heights.back()} * width);
    const Range own = piece(task_[1], column_block_, columns_);
    out_.once_per(task_[0], [&] {
      cells.start_fetching(block, stored_panel(own.begin / width_));
      lay_out(cells, block);
    });
    out_.loop({own.begin / width, ceil_div(own.end, width), ceil_div(columns_, width)}, [&](const Sym& number) {
      const Range columns = piece(number, width, columns_);
      const StoredPanel source = stored_panel(number * (width / width_));
      const PackedPanel panel = width == width_ ? source.pointers : widened(number, cells.groups);
      cells.for_each_tile(block, [&](const Sym& tile, const Range& rows) {
        fetch_for_epilogue(rows, columns);
        cells.multiply(block, tile, panel, source, {sums, 0, width});
        out_.loop(rows, [&](const Sym& row) {
          out_.vector_loop(columns, out_.target.lanes(), [&](const Sym& column) {
            out_.store_anchor({row, column}, out_.read(sums, (row - rows.begin) * width + column - columns.begin));
          });
        });
      });
    });
  }

  void lay_out(PackedRows& cells, const Range& block) {
    cells.for_each_row(block, [&](const Sym& number, const Sym& row) {
      out_.loop(whole(cells.groups), [&](const Sym& part) {
        const Value cell = cells.cell(number, part);
        out_.one_vector(part, whole(depth_), WeightFormat::group, [&](const Sym& k) {
          const Value x = out_.evaluate(anchor_.operands[0], {row, k});
          cells.tiles.write_cell(cell, splat(out_.if_active(x, x.like(0)), WeightFormat::group));
        });
      });
    });
  }

  StoredPanel stored_panel(const Sym& number) {
    const Node* words = anchor_.operands[1];
    const auto offset_in = [&](const Node* packed) { return number * packed->sizes()[1] * width_; };
    const auto start_of = [&](const Node* packed) { return out_.address(out_.buffer_of(packed), offset_in(packed)); };
    return {format_,
            out_.buffer_of(words).base,
            offset_in(words) * byte_size(DType::i32),
            {start_of(words), start_of(anchor_.operands.back())}};
  }

  /// Two panels of integers become one. A last one without a neighbour fills both halves.
  PackedPanel widened(const Sym& number, int64_t groups) {
    const Buffer both = out_.scratch(DType::bf16, groups * WeightFormat::group * 2 * width_);
    for (const int64_t side : {0, 1})
      widen_panel(out_, format_, stored_panel(min(2 * number + side, anchor_.operands[1]->sizes()[0] - 1)).pointers,
                  groups, out_.address(both, side * 2 * width_));
    return {both.base, both.base};
  }

  /// The lines arrive while the tile multiplies.
  void fetch_for_epilogue(const Range& rows, const Range& columns) {
    if (columns_ == 1 || rows_ == 1) return;
    const int64_t per_line = cache_line / byte_size(DType::f32);
    out_.loop(rows, [&](const Sym& row) {
      for (int64_t offset = 0; offset < std::min<int64_t>(fewest_columns, 2 * out_.target.lanes());
           offset += per_line) {
        const Sym column = out_.bind(out_.value_of(min(columns.begin + offset, columns_ - 1)), columns_);
        out_.only_note_addresses(
            column, [](Value address) { prefetch(address, 2); },
            [&] { out_.store_anchor({row, column}, out_.number(0, DType::f32)); });
      }
    });
  }

  Emitter& out_;
  const Node& anchor_;
  const WeightFormat& format_;
  const Sym rows_;
  const Sym columns_;
  const Sym depth_;
  /// Of a stored panel.
  const int width_;
  int64_t column_block_ = 0;
  Index task_;
};

}  // namespace

void emit_packed_matmul(Emitter& out) { PackedMatmul(out).emit(); }

}  // namespace fusee::kernel
