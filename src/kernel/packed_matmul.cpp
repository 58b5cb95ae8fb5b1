// A task is a block of rows times a few panels of packed weights. Each thread lays out the block's activations once,
// and quantises them if the weights are integers.
#include <algorithm>

#include "kernel/packed_tiles.h"
#include "kernel/panels.h"
#include "kernel/templates.h"

namespace fusee::kernel {
namespace {

constexpr int group = WeightFormat::group;
constexpr int64_t cache_line = 64;
/// Reading this much from memory takes a microsecond or two.
constexpr int64_t weights_per_task = 16 << 10;
/// An epilogue should write whole lines.
constexpr int64_t fewest_columns = 32;
/// With fewer tiles for each pass over the weights, memory could not keep up. More gain nothing.
constexpr int64_t fewest_tiles = 4;
constexpr int64_t most_tiles = 16;
/// Memory delivers about this much to one core while it answers one request.
constexpr int64_t streaming_distance = 4096;

class PackedMatmul {
 public:
  explicit PackedMatmul(Emitter& out)
      : out_(out),
        anchor_(*out.group.anchor),
        rows_(anchor_.sizes()[0]),
        depth_(anchor_.operands[0]->sizes()[1]),
        tiles_(weight_format(anchor_.text(0)), out.target, rows_),
        height_(tiles_.heights.back()),
        groups_(ceil_div(depth_, group).constant()),
        tile_bytes_(groups_ * height_ * tiles_.cell_bytes),
        panel_bytes_(groups_ * group * tiles_.width * tiles_.format.bits / 8) {
    require(anchor_.operands[1]->sizes()[2] == tiles_.width, "the weights were packed for another processor");
  }

  void emit() {
    const Sym& columns = anchor_.sizes()[1];
    const int64_t panels_per_task =
        std::max({weights_per_task / panel_bytes_, fewest_columns / tiles_.width, int64_t{1}});
    const int64_t column_block = panels_per_task * tiles_.width;
    // The activations stay in level 2, beside the weights that stream through.
    const int64_t fitting = std::clamp(out_.target.level2_bytes / 2 / tile_bytes_, fewest_tiles, most_tiles);
    const Sym all_tiles = ceil_div(rows_, height_);
    const Sym row_blocks = ceil_div(all_tiles, fitting);
    const Sym most_rows = min(all_tiles, fitting) * height_;
    const Index task = out_.task_in({row_blocks, ceil_div(columns, column_block)});
    const Sym block_rows = ceil_div(all_tiles, row_blocks) * height_;
    const Range rows = row_blocks == 1 ? whole(rows_) : bound(piece(task[0], block_rows, rows_));
    const Range own = piece(task[1], column_block, columns);

    cells_ = out_.scratch(DType::u8, most_rows / height_ * tile_bytes_);
    block_ = {out_.scratch(DType::f32, most_rows * column_block), 0, column_block};
    out_.once_per(task[0], [&] { lay_out(rows); });
    out_.loop({0, ceil_div(own.size(), tiles_.width), panels_per_task}, [&](const Sym& panel) {
      multiply(rows.size(), task[1] * panels_per_task + panel, panel * tiles_.width);
    });
    out_.loop(rows, [&](const Sym& row) {
      out_.vector_loop(own, out_.target.lanes(), [&](const Sym& column) {
        out_.store_anchor({row, column},
                          out_.read(block_.buffer, (row - rows.begin) * column_block + column - own.begin));
      });
    });
  }

 private:
  /// Keeps the divisions that give a range out of the loops over it.
  Range bound(const Range& range) {
    const auto once = [&](const Sym& end) { return out_.bind(out_.value_of(end), range.extent + 1); };
    return {once(range.begin), once(range.end), range.extent};
  }

  /// Calls `body` with the height of the lowest tile that has so many rows, or else of the tallest.
  void with_height(const Sym& needed, FunctionRef<void(int)> body, size_t choice = 0) {
    const int height = tiles_.heights[choice];
    if (height == height_) return body(height);
    out_.branch(out_.is_less(height, needed), [&] { with_height(needed, body, choice + 1); }, [&] { body(height); });
  }

  /// The rows that only fill up the last tile repeat the last one, since stale bytes might be slow to multiply.
  void lay_out(const Range& rows) {
    const Variable count(out_.value_of(rows.size()));
    if (!rows_.is_constant()) {
      const Sym before = (rows.size() - 1) / height_ * height_;
      with_height(rows.size() - before, [&](int height) { count.set(out_.value_of(before + height)); });
    }
    const Sym extent = round_up(rows_, height_);
    out_.loop({0, rows_.is_constant() ? rows.size() : out_.bind(count.get(), extent + 1), extent},
              [&](const Sym& number) {
                const Sym row = out_.bind(out_.value_of(min(rows.begin + number, rows.end - 1)), rows_);
                out_.loop(whole(groups_), [&](const Sym& part) {
                  const Value cell = out_.address(
                      cells_, number / height_ * tile_bytes_ + (part * height_ + number % height_) * tiles_.cell_bytes);
                  out_.one_vector(part, whole(depth_), group, [&](const Sym& k) {
                    const Value x = cast(out_.evaluate(anchor_.operands[0], {row, k}), DType::f32);
                    tiles_.write_cell(cell, splat(out_.if_active(x, x.like(0)), group));
                  });
                });
              });
  }

  /// A lone tile fetches a little way ahead of itself. Several share out the next panel.
  void multiply(const Sym& rows, const Sym& panel, const Sym& column) {
    const auto start_of = [&](const Node* packed) {
      return out_.address(out_.buffer_of(packed), panel * packed->sizes()[1] * tiles_.width);
    };
    const Sym count = ceil_div(rows, height_);
    const Value pace = out_.value_of(ceil_div(cache_line, count));
    const Value is_lone = out_.is_less(count, 2);
    out_.loop({0, count, ceil_div(rows_, height_)}, [&](const Sym& tile) {
      const Value share = out_.value_of(tile * (panel_bytes_ / cache_line)) * pace + out_.integer(panel_bytes_);
      const PackedProduct product{out_.address(cells_, tile * tile_bytes_),
                                  start_of(anchor_.operands[1]),
                                  start_of(anchor_.operands.back()),
                                  out_.integer(groups_),
                                  out_.address(block_.buffer, tile * height_ * block_.stride + column),
                                  out_.value_of(block_.stride * byte_size(DType::f32)),
                                  select(is_lone, out_.integer(streaming_distance), share),
                                  pace};
      with_height(rows - tile * height_, [&](int height) { multiply_packed(out_, tiles_, height, product); });
    });
  }

  Emitter& out_;
  const Node& anchor_;
  const Sym rows_;
  const Sym depth_;
  const PackedTiles tiles_;
  const int height_;
  const int64_t groups_;
  const int64_t tile_bytes_;
  const int64_t panel_bytes_;
  Buffer cells_;
  Matrix block_;
};

}  // namespace

void emit_packed_matmul(Emitter& out) { PackedMatmul(out).emit(); }

}  // namespace fusee::kernel
