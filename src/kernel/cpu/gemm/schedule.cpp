#include "kernel/cpu/gemm/schedule.h"

#include <algorithm>
#include <numeric>

namespace fusee::kernel {
namespace {

using Kind = Microkernel::Kind;

constexpr int64_t widest_block = 256;
/// One panel of AVX-512. With fewer columns, reading the rows from memory would take longer than multiplying them.
constexpr int64_t narrowest_block = 64;
/// A task of this many multiplications takes 2 to 5 microseconds.
constexpr int64_t work_per_task = 1 << 18;
/// Reading this much from memory takes a microsecond or two.
constexpr int64_t weight_bytes_per_task = 16 << 10;
/// An epilogue should write whole lines.
constexpr int64_t fewest_columns = 32;
/// With fewer rows for each pass over the weights, memory could not keep up. More gain nothing.
constexpr int64_t fewest_resident_rows = 48;
constexpr int64_t most_resident_tiles = 16;
constexpr int64_t fewest_streamed_rows = 12;
constexpr int64_t most_streamed_rows = 96;
constexpr int64_t fewest_tasks = 8;
/// A task's sums stay in level 1 until its epilogue.
constexpr int64_t most_sums = 6144;

int64_t pieces(int64_t total, int64_t size) { return std::max<int64_t>((total + size - 1) / size, 1); }

/// The choices for a block: even pieces of about half and twice the usual size, and so on.
int64_t pick_piece(const Knobs& knobs, const char* knob, int64_t usual, int64_t total, int64_t unit) {
  std::vector<int64_t> others;
  for (const int64_t largest : {usual / 4, usual / 2, 2 * usual, 4 * usual})
    if (largest < usual || usual < total) others.push_back(even_piece(total, largest, unit));
  return knobs.pick(knob, usual, others);
}

int bursts_for(int64_t bytes_per_turn) { return static_cast<int>(pieces(bytes_per_turn, segment_bytes)); }

class Scheduler {
 public:
  Scheduler(const MatmulProblem& problem, const Target& target, const Knobs& knobs)
      : problem_(problem),
        target_(target),
        knobs_(knobs),
        lanes_(target.lanes(problem.dtype)),
        rows_(std::max<int64_t>(problem.rows.hint(), 1)),
        columns_(std::max<int64_t>(problem.columns.hint(), 1)),
        depth_(std::max<int64_t>(problem.depth.hint(), 1)),
        // The resident operand shares level 2 with the one that streams by, and with the next block's source.
        cached_(target.level2_bytes * 45 / 100 / byte_size(problem.dtype)) {}

  MatmulSchedule choose() {
    if (problem_.format != nullptr && streams_weights()) {
      keep_rows_resident();
    } else {
      problem_.format != nullptr ? keep_weights_resident() : keep_panels_resident();
      choose_streamed_rows();
    }
    Microkernel& tile = schedule_.tiling.largest;
    tile.sums_in_order = problem_.sums_in_order && (problem_.format == nullptr || !problem_.format->is_integer());
    tile.resumes_sums = can_resume_sums();
    schedule_.row_unit = row_unit();
    schedule_.row_blocks = row_blocks();
    // A shallow product has too few turns to fetch much.
    const bool has_turns = depth_ >= 8 * depth_per_turn && (schedule_.packs_panels || problem_.format != nullptr) &&
                           !proves_at_most(problem_.rows, 2);
    schedule_.looks_ahead =
        has_turns && knobs_.pick_switch("prefetch", problem_.format == nullptr || !problem_.weights_are_cached);
    return std::move(schedule_);
  }

 private:
  /// Then cutting the depth changes no bit. Sums that a tile scales as it stores them cannot be taken up again.
  bool can_resume_sums() const {
    return problem_.sums_in_order && (problem_.format == nullptr || !problem_.format->has_scales());
  }

  /// Where rows stream by, each thread keeps its own from layer to layer. But nothing overlaps the first read of
  /// resident weights, so they must be few.
  bool streams_weights() const {
    const bool are_few = depth_ * columns_ * problem_.format->bits / 8 <= target_.level2_bytes / 4;
    const bool has_choice = are_few && !problem_.has_runs && !problem_.uses_matrix_unit && !problem_.widens &&
                            rows_ >= fewest_resident_rows;
    return !has_choice || knobs_.pick_switch("stream_weights", 4 * rows_ < columns_);
  }

  /// With few panels, resident rows are cut more than the cache asks, so that the threads end together.
  Sym row_blocks() const {
    const Sym needed = ceil_div(problem_.rows, schedule_.row_block);
    const int64_t wanted = pieces(fewest_tasks, pieces(columns_, schedule_.column_block));
    if (!schedule_.tiling.streams_panels || problem_.uses_matrix_unit || problem_.widens || wanted == 1) return needed;
    const Sym units = ceil_div(problem_.rows, schedule_.row_unit);
    return max(needed, min(units / 2, wanted));
  }

  int64_t row_unit() const {
    // A block that is turned on its way out begins at a whole vector.
    return std::lcm(schedule_.tiling.height(), problem_.stores_along_rows ? lanes_ : 1);
  }

  Microkernel tile_for_weights() const {
    const WeightFormat& format = *problem_.format;
    if (!format.is_integer()) return problem_.uses_matrix_unit ? matrix_tile() : stored_panel_tile(target_, format);
    const int cell = problem_.cell;
    const Microkernel tile =
        problem_.uses_matrix_unit ? matrix_tile(format, cell) : integer_tile(target_, format, cell, problem_.widens);
    return cell > 0 ? tile : on_bytes(tile, problem_.row_dtype);
  }

  void keep_rows_resident() {
    const WeightFormat* format = problem_.format;
    const Microkernel tile = tile_for_weights();
    const Tiling& tiling = schedule_.tiling =
        tiling_for_streamed_weights(tile, *format, target_, problem_.rows, problem_.columns, knobs_);
    if (problem_.weights_are_cached) schedule_.tiling.largest.bursts = 0;
    schedule_.packs_panels = false;
    schedule_.row_block =
        resident_rows(target_, problem_.rows, depth_ * (tile.cell > 0 ? 1 : byte_size(tile.row_dtype)), row_unit(),
                      fewest_resident_rows, knobs_);

    const int64_t column_bytes = pieces(depth_ * format->bits, 8);
    const int64_t unit = std::lcm(fewest_columns, problem_.column_unit);
    const int64_t usual = std::max<int64_t>(weight_bytes_per_task / column_bytes / unit, 1) * unit;
    // The prefetcher runs a piece ahead, so a deep panel is cut, to leave level 2 to the rows. A task then has only
    // one.
    const int64_t deepest = target_.level2_bytes / 8 * depth_ / (column_bytes * tiling.width);
    if (tile.kind == Kind::outer_products && deepest < depth_ && rows_ > 2 * tiling.height() &&
        problem_.column_unit == 1 && (!problem_.sums_in_order || can_resume_sums())) {
      schedule_.depth_block = even_piece(depth_, deepest, WeightFormat::group);
      schedule_.column_block = tiling.width;
    } else {
      schedule_.depth_block = depth_;
      schedule_.column_block = knobs_.pick("columns", usual, {2 * usual, 4 * usual, 8 * usual});
    }
  }

  void keep_weights_resident() {
    schedule_.tiling = Tiling(tile_for_weights(), target_, problem_.rows, problem_.columns);
    schedule_.packs_panels = false;
    schedule_.column_block = pieces(columns_, schedule_.tiling.width) * schedule_.tiling.width;
    schedule_.depth_block = depth_;
  }

  void choose_dots(const Microkernel& tile) {
    // A dot product's lanes are all busy, but it ends in a horizontal sum, which a short depth does not repay.
    const int most = std::max(columns_ < lanes_ ? lanes_ / 2 : lanes_ * 3 / 8, 1);
    const Sym rest = problem_.columns % lanes_;
    // Rows that must be packed would be packed again, unless no columns are left for panels.
    const bool can = problem_.row_stride ? problem_.rows_are_contiguous : columns_ <= most;
    bool has_dots = can && (depth_ >= 16 * lanes_ || problem_.columns == 1);
    if (can && rest != 0) has_dots = knobs_.pick_switch("dots", has_dots);
    if (!has_dots) return;
    schedule_.most_dots = most;
    Microkernel dots = tile;
    dots.kind = Kind::dot_products;
    if (problem_.row_stride) dots.row_dtype = problem_.row_dtype;
    dots.vectors = rest.is_constant() ? static_cast<int>(even_piece(rest.constant(), tile.vectors, 1)) : tile.vectors;
    if (!problem_.weights_are_cached) dots.bursts = bursts_for(tile.rows * lanes_ * byte_size(dots.row_dtype));
    schedule_.dot_tiling = Tiling(dots, target_, problem_.rows, most);
    if (!rest.is_constant() && dots.vectors > 1)
      schedule_.dot_tiling.widths = dots.vectors > 2 ? std::vector{1, 2, dots.vectors} : std::vector{1, 2};
  }

  void keep_panels_resident() {
    Microkernel tile = wide_tile(target_, problem_.dtype);
    if (!problem_.sums_in_order) choose_dots(tile);
    // Rows that are packed anyway can fill the registers that few columns leave.
    if (!problem_.row_stride && problem_.dtype == DType::f32 && schedule_.most_dots == 0 &&
        proves_at_most(problem_.columns, 2 * lanes_))
      tile = tall_tile(target_);
    // With a single tile of rows, each panel is used once. It is read where it lies, a few long rows of it at a time,
    // which the processor's own prefetcher can follow.
    schedule_.packs_panels = !problem_.columns_are_side_by_side || !proves_at_most(problem_.rows, tile.rows);
    const Sym in_panels = columns_in_panels(problem_.columns, lanes_, schedule_.most_dots);
    schedule_.column_block = choose_column_block(in_panels, tile.vectors * lanes_);
    schedule_.depth_block = choose_depth_block();
    choose_tiling(tile, in_panels);
  }

  int64_t choose_column_block(const Sym& in_panels, int width) const {
    // If all panels are few, each thread takes whole rows, which the next layer then finds in its cache.
    const bool are_few = in_panels.is_constant() && columns_ * depth_ <= cached_ * 2 / 3 && rows_ >= columns_;
    int64_t largest = are_few ? columns_ + width : std::clamp<int64_t>(cached_ / depth_, narrowest_block, widest_block);
    if (!schedule_.packs_panels) largest = std::clamp(columns_ / 8, widest_block, 4 * widest_block);
    const int64_t columns = in_panels.is_constant() ? in_panels.constant() : largest;
    return pick_piece(knobs_, "columns", even_piece(columns, largest, width),
                      in_panels.is_constant() ? columns : columns_, width);
  }

  Sym choose_depth_block() const {
    constexpr int64_t unit = 16;
    const int64_t deepest = std::max<int64_t>(cached_ / schedule_.column_block, unit);
    if (problem_.run != problem_.depth) {
      const bool can_cut = problem_.depth.is_constant() && problem_.depth != 0 && proves_multiple(problem_.run, fold);
      return can_cut ? even_piece(depth_, deepest, problem_.run.hint()) : max(problem_.depth, 1);
    }
    const int64_t usual = problem_.depth.is_constant() ? even_piece(depth_, deepest, unit) : deepest / unit * unit;
    return pick_piece(knobs_, "depth", schedule_.packs_panels ? usual : unit, depth_, unit);
  }

  void choose_tiling(Microkernel tile, const Sym& in_panels) {
    const bool packs = schedule_.packs_panels;
    const bool has_pairs = target_.bf16_pairs != Target::Bf16Pairs::none && problem_.is_plain_bf16 && packs &&
                           !problem_.sums_in_order && problem_.rows_are_contiguous &&
                           proves_multiple(problem_.depth, 2) && in_panels != 0;
    if (has_pairs) tile = in_pairs(tile);
    if (!packs) tile.panel_dtype = problem_.column_dtype;
    Tiling& tiling = schedule_.tiling = Tiling(tile, target_, problem_.rows, in_panels);
    // Narrower vectors load fast enough as they are.
    const Sym last_vectors = ceil_div(in_panels % tiling.width, lanes_);
    tiling.folds = lanes_ == 16 && tile.vectors == fold && packs && !has_pairs && !problem_.sums_in_order &&
                   (problem_.rows_are_contiguous || !problem_.row_stride) && proves_multiple(problem_.depth, fold) &&
                   last_vectors != 0 && !proves_at_most(most_folded_vectors + 1, last_vectors) &&
                   knobs_.pick_switch("folds", true);
    if (tiling.folds) std::erase_if(tiling.widths, [](int vectors) { return vectors <= most_folded_vectors; });
  }

  void choose_streamed_rows() {
    Tiling& tiling = schedule_.tiling;
    if (problem_.rows_are_contiguous && !problem_.weights_are_cached)
      tiling.largest.bursts = bursts_for(tiling.height() * depth_per_turn * byte_size(problem_.row_dtype));
    // Small tasks finish together. But panels that come from level 3 must serve many rows.
    const int64_t columns = std::min(columns_, schedule_.column_block);
    const int64_t most = std::clamp(most_sums / columns, fewest_streamed_rows, most_streamed_rows);
    const int64_t for_work = std::clamp(work_per_task * (problem_.cell > 0 || problem_.dtype == DType::i32 ? 4 : 1) /
                                            (depth_ * std::max<int64_t>(columns, lanes_)),
                                        fewest_streamed_rows, most);
    const int64_t rows = schedule_.depth_block.hint() < depth_ ? most_streamed_rows : for_work;
    const int64_t unit = row_unit();
    schedule_.row_block = pick_piece(knobs_, "rows", pieces(rows, unit) * unit, rows_, unit);
  }

  const MatmulProblem& problem_;
  const Target& target_;
  const Knobs& knobs_;
  const int lanes_;
  /// These three are the example's.
  const int64_t rows_;
  const int64_t columns_;
  const int64_t depth_;
  /// How many elements the resident operand may have.
  const int64_t cached_;
  MatmulSchedule schedule_;
};

}  // namespace

int64_t even_piece(int64_t total, int64_t largest, int64_t unit) {
  const int64_t units = pieces(total, unit);
  return pieces(units, pieces(units, std::max<int64_t>(largest / unit, 1))) * unit;
}

MatmulSchedule choose_schedule(const MatmulProblem& problem, const Target& target, const Knobs& knobs) {
  return Scheduler(problem, target, knobs).choose();
}

Sym columns_in_panels(const Sym& columns, int lanes, int most_dots) {
  return most_dots == 0 ? columns : min(columns, (columns + lanes - 1 - most_dots) / lanes * lanes);
}

Tiling tiling_for_streamed_weights(const Microkernel& largest, const WeightFormat& format, const Target& target,
                                   const Sym& rows, const Sym& columns, const Knobs& knobs) {
  Microkernel tile = largest;
  if (tile.kind != Kind::matrix_unit) {
    // Tiles of one height, or nearly: a low one would wait for its loads.
    const auto even = [&](int64_t limit) { return rows.is_constant() ? even_piece(rows.constant(), limit, 1) : limit; };
    // Two more rows fit beside weights that need no widening, and so many divide the pixels of the usual images.
    const bool can_grow = tile.rows == 12 && tile.format == nullptr;
    int most = tile.rows + (can_grow && (rows.is_constant() || proves_multiple(rows, 7)) ? 2 : 0);
    for (const int lower : {6, 7})
      if (tile.kind == Kind::integers && tile.rows == 8 && proves_multiple(rows, lower)) most = lower;
    tile.rows = static_cast<int>(
        knobs.pick("height", even(most), {even(most * 7 / 8), even(most * 3 / 4), even(most * 5 / 8)}));
  }
  Tiling tiling(tile, target, rows, columns);
  tiling.streams_panels = true;
  tiling.largest.bursts = bursts_for(int64_t{tile.depth_per_fetch()} * tiling.width * format.bits / 8);
  // A request for a line that is already on its way still holds one of the core's few fill buffers.
  tiling.sharing_tiles = rows.hint() >= 2 * tiling.height() ? 2 : 1;
  return tiling;
}

int64_t resident_rows(const Target& target, const Sym& rows, int64_t row_bytes, int64_t unit, int64_t fewest,
                      const Knobs& knobs) {
  const int64_t least = pieces(fewest, unit);
  const int64_t most = std::max(least, std::min(most_resident_tiles, pieces(256, unit)));
  const int64_t fitting = std::clamp(target.level2_bytes / 2 / (row_bytes * unit), least, most) * unit;
  const int64_t usual = rows.is_constant() ? even_piece(rows.constant(), fitting, unit) : fitting;
  return pick_piece(knobs, "rows", usual, rows.hint(), unit);
}

Range even_block(Emitter& out, const Sym& number, const Sym& count, const Sym& rows, int64_t unit) {
  if (count == 1) return whole(rows);
  const Sym units = ceil_div(rows, unit);
  // Bound, the divisions stay out of the loops over the block.
  const auto start_of = [&](const Sym& block) {
    return out.bind(out.value_of(block * units / count), units + 1) * unit;
  };
  return {start_of(number), min(start_of(number + 1), rows), rows};
}

}  // namespace fusee::kernel
