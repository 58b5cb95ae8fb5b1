#include "kernel/packed_rows.h"

#include <algorithm>

namespace fusee::kernel {
namespace {

constexpr int group = WeightFormat::group;
constexpr int64_t cache_line = 64;
/// With fewer rows for each pass over the weights, memory could not keep up. More gain nothing.
constexpr int64_t fewest_rows = 48;
constexpr int64_t most_tiles = 16;
/// Memory delivers about this much to one core while it answers one request.
constexpr int64_t streaming_distance = 4096;

}  // namespace

PackedRows::PackedRows(Emitter& out, const WeightFormat& format, const Sym& rows, const Sym& depth, int layers)
    : tiles(format, out.target, rows, out.group.knobs),
      groups(ceil_div(depth, group).constant()),
      panel_bytes(groups * group * tiles.width * format.bits / 8),
      out_(out),
      rows_(rows),
      height_(tiles.heights.back()),
      tile_bytes_(groups * height_ * tiles.cell_bytes) {
  // The activations stay in level 2, beside the weights that stream through.
  const int64_t fewest = layers > 1 ? 2 : std::clamp<int64_t>(fewest_rows / height_, 4, most_tiles);
  int64_t fitting = std::clamp(out.target.level2_bytes / 2 / (layers * tile_bytes_), fewest, most_tiles);
  const Sym all_tiles = ceil_div(rows, height_);
  const auto even = [&](int64_t limit) {
    return rows.is_constant() ? max(ceil_div(all_tiles, max(ceil_div(all_tiles, limit), 1)), 1).constant() : limit;
  };
  fitting = out.group.knobs.pick(
      "tiles", even(fitting), {even((fitting + 3) / 4), even((fitting + 1) / 2), even(2 * fitting), even(4 * fitting)});
  block_count_ = ceil_div(all_tiles, fitting);
  most_rows_ = min(all_tiles, fitting) * height_;
  // With one line more, the layers' cells do not compete for the same sets of a cache.
  layer_bytes_ = min(all_tiles, fitting) * tile_bytes_ + (layers > 1 ? cache_line : 0);
  cells_ = out.scratch(DType::u8, layers * layer_bytes_);
}

Range PackedRows::block(const Sym& number) {
  if (block_count_ == 1) return whole(rows_);
  const Range range = piece(number, ceil_div(ceil_div(rows_, height_), block_count_) * height_, rows_);
  // Keeps the divisions out of the loops over it.
  const auto once = [&](const Sym& end) { return out_.bind(out_.value_of(end), rows_ + 1); };
  return {once(range.begin), once(range.end), rows_};
}

/// Calls `body` with the height of the lowest tile that has so many rows, or else of the tallest.
void PackedRows::with_height(const Sym& needed, FunctionRef<void(int)> body, size_t choice) {
  const int height = tiles.heights[choice];
  if (height == height_) return body(height);
  out_.branch(out_.is_less(height, needed), [&] { with_height(needed, body, choice + 1); }, [&] { body(height); });
}

/// The rows that only fill up the last tile repeat the last one, since stale bytes might be slow to multiply.
void PackedRows::for_each_row(const Range& block, FunctionRef<void(const Sym&, const Sym&)> body) {
  const Variable count(out_.value_of(block.size()));
  if (!rows_.is_constant()) {
    const Sym before = (block.size() - 1) / height_ * height_;
    with_height(block.size() - before, [&](int height) { count.set(out_.value_of(before + height)); });
  }
  const Sym extent = round_up(rows_, height_);
  out_.loop({0, rows_.is_constant() ? block.size() : out_.bind(count.get(), extent + 1), extent},
            [&](const Sym& number) {
              body(number, out_.bind(out_.value_of(min(block.begin + number, block.end - 1)), rows_));
            });
}

Value PackedRows::cell(const Sym& number, const Sym& group, const Sym& layer) {
  return out_.address(cells_, layer * layer_bytes_ + number / height_ * tile_bytes_ +
                                  (group * height_ + number % height_) * tiles.cell_bytes);
}

/// A lone tile fetches a little way ahead of itself. Several share out the next panel.
void PackedRows::multiply(const Range& block, Value words, Value scales, const Matrix& result, const Sym& layer) {
  const Sym count = ceil_div(block.size(), height_);
  const Value pace = out_.value_of(ceil_div(cache_line, count));
  const Value is_lone = out_.is_less(count, 2);
  const int64_t distance = proves_at_most(height_ + 1, rows_)
                               ? streaming_distance
                               : out_.group.knobs.pick("prefetch", streaming_distance, {1024, 2048, 8192, 16384});
  out_.loop({0, count, ceil_div(rows_, height_)}, [&](const Sym& tile) {
    const Value share = out_.value_of(tile * (panel_bytes / cache_line)) * pace + out_.integer(panel_bytes);
    const PackedProduct product{out_.address(cells_, layer * layer_bytes_ + tile * tile_bytes_),
                                words,
                                scales,
                                out_.integer(groups),
                                out_.address(result.buffer, result.offset + tile * height_ * result.stride),
                                out_.value_of(result.stride * byte_size(DType::f32)),
                                select(is_lone, out_.integer(distance), share),
                                pace};
    with_height(block.size() - tile * height_, [&](int height) { multiply_packed(out_, tiles, height, product); });
  });
}

}  // namespace fusee::kernel
