#include "kernel/matmul_schedule.h"

#include <algorithm>
#include <numeric>

#include "kernel/tiles.h"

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

}  // namespace

MatmulSchedule default_schedule(const MatmulProblem& problem, const Target& target) {
  const int lanes = target.lanes(problem.dtype);
  const int width = panel_width(target, problem.dtype);
  const int64_t depth = std::max<int64_t>(problem.depth.hint(), 1);
  MatmulSchedule schedule;

  // A dot product's lanes are all busy, but it ends in a horizontal sum, which a short depth does not repay.
  if (problem.rows_are_contiguous && (depth >= 16 * lanes || problem.columns == 1))
    schedule.most_dots = std::max(lanes * 3 / 8, 1);
  const Sym rest = problem.columns % lanes;
  schedule.dot_columns =
      rest.is_constant() ? static_cast<int>(even_piece(rest.constant(), tile_vectors(target), 1)) : 2;

  // Narrower vectors load fast enough as they are.
  schedule.folds = lanes == 16 && problem.rows_are_contiguous && proves_multiple(problem.depth, fold);

  // The panels that a task works on stay in level 2. They share it with the rows that stream through, and with the next
  // panels' source.
  const int64_t cached = target.level2_bytes * 45 / 100 / byte_size(problem.dtype);
  const int64_t widest = std::clamp<int64_t>(cached / depth, narrowest_block, widest_block);
  int64_t columns = widest;
  if (problem.columns.is_constant())
    columns = problem.columns.constant() - (rest.constant() <= schedule.most_dots ? rest.constant() : 0);
  schedule.column_block = even_piece(columns, widest, width);
  const int64_t deepest = cached / schedule.column_block;
  schedule.depth_block = problem.depth.is_constant() ? even_piece(depth, deepest, 16) : deepest / 16 * 16;

  // With a single tile of rows, each panel is used once. It is read where it lies, a few long rows of it at a time,
  // which the processor's own prefetcher can follow.
  if (problem.columns_are_contiguous && proves_at_most(problem.rows, tile_rows) && rest == 0) {
    schedule.packs = schedule.folds = false;
    schedule.column_block =
        even_piece(columns, std::max(widest_block, std::min<int64_t>(columns / 8, 4 * widest_block)), width);
    schedule.depth_block = 16;
  }

  schedule.pairs = target.bf16_pairs != Target::Bf16Pairs::none && problem.is_plain_bf16 && schedule.packs &&
                   problem.rows_are_contiguous && proves_multiple(problem.depth, 2) &&
                   !proves_at_most(problem.columns, schedule.most_dots);
  if (schedule.pairs) schedule.folds = false;

  // Small tasks finish together. But panels that come from level 3 must serve many rows, and so must a turned result.
  const int64_t work_per_row = depth * std::max(std::min(columns, schedule.column_block), narrowest_block);
  const int64_t unit = problem.stores_along_rows ? std::lcm(tile_rows, lanes) : tile_rows;
  const int64_t fewest = schedule.depth_block < depth ? most_rows : fewest_rows;
  schedule.row_block = pieces(std::clamp<int64_t>(work_per_task / work_per_row, fewest, most_rows), unit) * unit;
  return schedule;
}

}  // namespace fusee::kernel
