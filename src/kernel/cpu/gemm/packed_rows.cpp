#include "kernel/cpu/gemm/packed_rows.h"

#include <algorithm>

#include "kernel/cpu/gemm/matrix_tiles.h"
#include "kernel/cpu/gemm/weight_stream.h"

namespace fusee::kernel {
namespace {

constexpr int group = WeightFormat::group;
/// With fewer rows for each pass over the weights, memory could not keep up. More gain nothing.
constexpr int64_t fewest_rows = 48;
constexpr int64_t most_tiles = 16;
/// Memory delivers about 2 KiB to one core while it answers one request.
constexpr int64_t streaming_distance = window_bytes + 2048;

}  // namespace

PackedRows::PackedRows(Emitter& out, PackedTiles kind, const Sym& rows, const Sym& depth, const Knobs& knobs,
                       int layers)
    : tiles(std::move(kind)),
      groups(ceil_div(depth, group).constant()),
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
  fitting = knobs.pick("tiles", even(fitting),
                       {even((fitting + 3) / 4), even((fitting + 1) / 2), even(2 * fitting), even(4 * fitting)});
  block_count_ = ceil_div(all_tiles, fitting);
  most_rows_ = min(all_tiles, fitting) * height_;
  // With one line more, the layers' cells do not compete for the same sets of a cache.
  layer_bytes_ = min(all_tiles, fitting) * tile_bytes_ + (layers > 1 ? line_bytes : 0);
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

void PackedRows::for_each_tile(const Range& block, FunctionRef<void(const Sym&, const Range&)> body) {
  out_.loop({0, ceil_div(block.size(), height_), ceil_div(rows_, height_)}, [&](const Sym& tile) {
    const Sym first = block.begin + tile * height_;
    body(tile, {first, min(first + height_, block.end), block.extent});
  });
}

int64_t PackedRows::bytes_of(const StoredPanel& panel) const {
  return groups * group * tiles.width * panel.format.bits / 8;
}

/// How far the fetching is ahead when a panel begins. The tiles fetch equal shares, but the first one reads it all.
Sym PackedRows::lead(const Range& block, const StoredPanel& panel) const {
  const bool is_read_at_once = &panel.format != &tiles.format;
  const Sym share = is_read_at_once ? 0 : bytes_of(panel) / max(ceil_div(block.size(), height_), 1);
  return streaming_distance + bytes_of(panel) - share;
}

void PackedRows::start_fetching(const Range& block, const StoredPanel& first) {
  fetch_between(first.all_words, out_.value_of(first.offset / window_bytes * window_bytes),
                out_.value_of(first.offset + lead(block, first)));
}

void PackedRows::multiply(const Range& block, const Sym& tile, const PackedPanel& panel, const StoredPanel& source,
                          const Matrix& result, const Sym& layer) {
  const int64_t unit = tiles.uses_matrix_unit ? bytes_of(source) / groups : line_bytes;
  const Value pace = out_.value_of(ceil_div(unit, ceil_div(block.size(), height_)));
  const Value distance = out_.value_of(tile * (bytes_of(source) / unit)) * pace + out_.value_of(lead(block, source));
  const Value next_scales =
      advance(source.pointers.scales, quotient(distance, out_.integer(2 * int64_t{source.format.bits})));
  const PackedProduct product{out_.address(cells_, layer * layer_bytes_ + tile * tile_bytes_),
                              panel,
                              out_.integer(groups),
                              out_.address(result.buffer, result.offset),
                              out_.value_of(result.stride * byte_size(DType::f32)),
                              {source.all_words, next_scales},
                              out_.value_of(source.offset) + distance,
                              pace};
  const auto multiply_tile = tiles.uses_matrix_unit ? multiply_in_matrix_unit : multiply_packed;
  with_height(block.size() - tile * height_, [&](int height) { multiply_tile(out_, tiles, height, product); });
}

}  // namespace fusee::kernel
