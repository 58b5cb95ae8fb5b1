#include "kernel/matmul_schedule.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "kernel/tiles.h"

namespace fusee::kernel {
namespace {

int64_t knob(const char* name, int64_t value) {
  const char* text = std::getenv(name);
  return text ? std::atoll(text) : value;
}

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
  schedule.folds =
      lanes == 16 && problem.rows_are_contiguous && proves_multiple(problem.depth, fold) && knob("K_FOLD", 1);

  // The panels that a task works on stay in level 2, beside the rows that stream through it.
  const int64_t cached = target.level2_bytes * knob("K_L2", 45) / 100 / byte_size(problem.dtype);
  const int64_t widest = std::clamp<int64_t>(cached / depth, knob("K_MINC", 64), knob("K_MAXC", 256));
  int64_t columns = widest;
  if (problem.columns.is_constant())
    columns = problem.columns.constant() - (rest.constant() <= schedule.most_dots ? rest.constant() : 0);
  schedule.column_block = even_piece(columns, widest, width);
  const int64_t deepest = std::min(knob("K_KC", 100000), cached / schedule.column_block);
  schedule.depth_block = problem.depth.is_constant() ? even_piece(depth, deepest, 16) : deepest / 16 * 16;

  // Small tasks finish together. But panels that come from level 3 must serve many rows, and so must a turned result.
  const int64_t work_per_row = depth * std::clamp<int64_t>(columns, lanes, schedule.column_block);
  const int64_t unit = problem.stores_along_rows ? std::lcm(tile_rows, lanes) : tile_rows;
  const int64_t fewest = schedule.depth_block < depth ? knob("K_ROWS2", 96) : knob("K_ROWS", 12);
  schedule.row_block =
      pieces(std::clamp<int64_t>(knob("K_WORK", 1 << 19) / work_per_row, fewest, std::max<int64_t>(fewest, 96)), unit) *
      unit;
  return schedule;
}

}  // namespace fusee::kernel
