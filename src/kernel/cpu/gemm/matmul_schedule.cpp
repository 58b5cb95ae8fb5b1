#include "kernel/cpu/gemm/matmul_schedule.h"

#include <algorithm>
#include <numeric>

#include "kernel/cpu/gemm/tiles.h"

namespace fusee::kernel {
namespace {

constexpr int64_t widest_block = 256;
/// One panel of AVX-512. With fewer columns, reading the rows from memory would take longer than multiplying them.
constexpr int64_t narrowest_block = 64;
/// A task of this many multiplications takes some 5 microseconds.
constexpr int64_t work_per_task = 1 << 19;
constexpr int64_t fewest_rows = 2 * tile_rows;
constexpr int64_t most_rows = 16 * tile_rows;

int64_t pieces(int64_t total, int64_t size) { return std::max<int64_t>((total + size - 1) / size, 1); }

/// The smallest multiple of `unit` that cuts `total` into as few pieces as `largest` does.
int64_t even_piece(int64_t total, int64_t largest, int64_t unit) {
  const int64_t units = pieces(total, unit);
  return pieces(units, pieces(units, std::max<int64_t>(largest / unit, 1))) * unit;
}

/// The choices for a block: even pieces of about half and twice the usual size, and so on.
int64_t pick_piece(const Knobs& knobs, const char* knob, int64_t usual, int64_t total, int64_t unit) {
  std::vector<int64_t> others;
  for (const int64_t largest : {usual / 4, usual / 2, 2 * usual, 4 * usual})
    if (largest < usual || usual < total) others.push_back(even_piece(total, largest, unit));
  return knobs.pick(knob, usual, others);
}

}  // namespace

MatmulSchedule choose_schedule(const MatmulProblem& problem, const Target& target, const Knobs& knobs) {
  const int lanes = target.lanes(problem.dtype);
  const int width = panel_width(target, problem.dtype);
  const int64_t depth = std::max<int64_t>(problem.depth.hint(), 1);
  MatmulSchedule schedule;

  // A dot product's lanes are all busy, but it ends in a horizontal sum, which a short depth does not repay.
  const Sym rest = problem.columns % lanes;
  bool has_dots = problem.rows_are_contiguous && (depth >= 16 * lanes || problem.columns == 1);
  if (problem.rows_are_contiguous && rest != 0) has_dots = knobs.pick_switch("dots", has_dots);
  if (has_dots) schedule.most_dots = std::max(lanes * 3 / 8, 1);
  schedule.dot_columns =
      rest.is_constant() ? static_cast<int>(even_piece(rest.constant(), tile_vectors(target), 1)) : 2;

  // Narrower vectors load fast enough as they are.
  schedule.folds = lanes == 16 && problem.rows_are_contiguous && proves_multiple(problem.depth, fold) &&
                   (proves_multiple(problem.columns, width) || knobs.pick_switch("folds", true));

  // The panels that a task works on stay in level 2. They share it with the rows that stream through, and with the next
  // panels' source.
  const int64_t cached = target.level2_bytes * 45 / 100 / byte_size(problem.dtype);
  const int64_t widest = std::clamp<int64_t>(cached / depth, narrowest_block, widest_block);
  int64_t columns = widest;
  if (problem.columns.is_constant())
    columns = problem.columns.constant() - (rest.constant() <= schedule.most_dots ? rest.constant() : 0);
  // With a single tile of rows, each panel is used once. It is read where it lies, a few long rows of it at a time,
  // which the processor's own prefetcher can follow.
  if (problem.columns_are_contiguous && proves_at_most(problem.rows, tile_rows) && rest == 0)
    schedule.packs = schedule.folds = false;
  const int64_t largest = schedule.packs ? widest : std::clamp(columns / 8, widest_block, 4 * widest_block);
  schedule.column_block = pick_piece(knobs, "columns", even_piece(columns, largest, width),
                                     problem.columns.is_constant() ? columns : problem.columns.hint(), width);
  const int64_t deepest = std::max<int64_t>(cached / schedule.column_block, 16);
  schedule.depth_block = !schedule.packs               ? 16
                         : problem.depth.is_constant() ? even_piece(depth, deepest, 16)
                                                       : deepest / 16 * 16;
  schedule.depth_block = pick_piece(knobs, "depth", schedule.depth_block, depth, 16);

  schedule.pairs = target.bf16_pairs != Target::Bf16Pairs::none && problem.is_plain_bf16 && schedule.packs &&
                   problem.rows_are_contiguous && proves_multiple(problem.depth, 2) &&
                   !proves_at_most(problem.columns, schedule.most_dots);
  if (schedule.pairs) schedule.folds = false;

  // Small tasks finish together. But panels that come from level 3 must serve many rows, and so must a turned result.
  const int64_t work_per_row = depth * std::max(std::min(columns, schedule.column_block), narrowest_block);
  const int64_t unit = problem.stores_along_rows ? std::lcm(tile_rows, lanes) : tile_rows;
  const int64_t fewest = schedule.depth_block < depth ? most_rows : fewest_rows;
  schedule.row_block = pieces(std::clamp<int64_t>(work_per_task / work_per_row, fewest, most_rows), unit) * unit;
  schedule.row_block = pick_piece(knobs, "rows", schedule.row_block, problem.rows.hint(), unit);
  schedule.looks_ahead = schedule.packs && knobs.pick_switch("prefetch", true);
  return schedule;
}

}  // namespace fusee::kernel
