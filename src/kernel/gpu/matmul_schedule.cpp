#include "kernel/gpu/matmul_schedule.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <vector>

#include "core/error.h"

namespace fusee::kernel::simt {
namespace {

constexpr int fragment_side = 16;
constexpr int most_threads = 256;
/// Leaving room for a second block, such as the next kernel's, measured slower.
constexpr int64_t most_shared_bytes = 200000;
constexpr int64_t most_stage_bytes = 32768;

// Cycles of a Hopper multiprocessor. They are estimates, which only rank the schedules.
constexpr double bytes_per_cycle = 40;
constexpr double tensor_products_per_cycle = 1100;
constexpr double plain_products_per_cycle = 80;
constexpr double shared_bytes_per_cycle = 128;
constexpr double peer_bytes_per_cycle = 32;
constexpr double instructions_per_cycle = 80;
constexpr double cycles_per_step = 60;
constexpr double cycles_per_cluster = 2500;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// Halves the longer side of a worker's part until there are workers enough or the parts are too small to be worth
/// their loads. The remaining workers share the depth.
void arrange_workers(MatmulSchedule& schedule, int workers) {
  const int least_side = schedule.uses_tensor_cores ? 2 * fragment_side : 4;
  schedule.row_workers = schedule.column_workers = 1;
  while (schedule.row_workers * schedule.column_workers < workers) {
    const int rows = schedule.rows / schedule.row_workers;
    const int columns = schedule.columns / schedule.column_workers;
    const int longer = std::max(rows, columns);
    const int slice = schedule.uses_tensor_cores ? fragment_side : 4;
    const bool depth_suffices = workers / (schedule.row_workers * schedule.column_workers) * slice <= schedule.depth;
    if (longer <= least_side && (depth_suffices || longer <= (schedule.uses_tensor_cores ? fragment_side : 1))) break;
    (rows >= columns ? schedule.row_workers : schedule.column_workers) *= 2;
  }
  schedule.depth_workers = workers / (schedule.row_workers * schedule.column_workers);
}

std::optional<MatmulSchedule> schedule_for(const MatmulProblem& problem, const GpuLimits& gpu, int rows, int columns,
                                           int splits) {
  MatmulSchedule schedule{.uses_tensor_cores = is_half(problem.dtype) && gpu.has_tensor_cores,
                          .rows = rows,
                          .columns = columns,
                          .splits = splits};
  const int64_t size = byte_size(problem.dtype);
  const int64_t share = ceil_div(problem.depth, splits);
  const auto budget = std::min<int64_t>(gpu.shared_bytes, most_shared_bytes);
  // Each stage costs a barrier, so small tiles take deep ones.
  const bool streams = problem.streams && gpu.has_tensor_cores;
  const int64_t stage_bytes = std::min(most_stage_bytes, budget / (streams ? 3 : 2));
  const auto fitting = std::bit_floor<uint64_t>(std::max<int64_t>(stage_bytes / ((rows + columns) * size), 8));
  schedule.depth = static_cast<int>(std::min<uint64_t>(
      {fitting, problem.streams ? 256U : 64U, std::bit_ceil<uint64_t>(std::max<int64_t>(share, 32))}));
  // A last stage that is mostly zeros is wasted work.
  while (schedule.depth > 64 && share % schedule.depth != 0 && share < 8 * schedule.depth) schedule.depth /= 2;
  const int64_t steps = ceil_div(share, schedule.depth);
  schedule.stages = static_cast<int>(
      std::max<int64_t>(streams ? std::min(steps, budget / ((rows + columns) * size * schedule.depth)) : 2, 2));
  arrange_workers(schedule, std::min(gpu.threads, most_threads) / (schedule.uses_tensor_cores ? warp_size : 1));

  const int slice = schedule.uses_tensor_cores ? fragment_side : static_cast<int>(16 / size);
  const int sums_per_thread = rows * columns * schedule.depth_workers / schedule.threads();
  if (schedule.depth_workers * slice > schedule.depth || schedule.shared_bytes(problem.dtype) > budget ||
      sums_per_thread * byte_size(compute_type(problem.dtype)) > (schedule.uses_tensor_cores ? 256 : 128) ||
      (splits > 1 && (splits - 1) * steps * schedule.depth >= problem.depth))
    return std::nullopt;
  return schedule;
}

double cycles_of(const MatmulSchedule& schedule, const MatmulProblem& problem, const GpuLimits& gpu) {
  const auto steps = static_cast<double>(ceil_div(ceil_div(problem.depth, schedule.splits), schedule.depth));
  const double depth = steps * schedule.depth;
  const auto size = static_cast<double>(byte_size(problem.dtype));
  const double results = schedule.rows * schedule.columns;
  const auto lines = static_cast<double>(std::min<int64_t>(schedule.rows, problem.rows) +
                                         std::min<int64_t>(schedule.columns, problem.columns));
  const double loading = lines * depth * size / bytes_per_cycle * (problem.streams ? 1 : 4);
  const double multiplying =
      results * depth / (schedule.uses_tensor_cores ? tensor_products_per_cycle : plain_products_per_cycle);
  const double reading = schedule.uses_tensor_cores
                             ? (schedule.rows * schedule.column_workers + schedule.columns * schedule.row_workers) *
                                   depth * size / shared_bytes_per_cycle
                             : 0;
  const double finishing =
      results *
      (schedule.depth_workers * 4 *
           (1 / shared_bytes_per_cycle + 1 / (schedule.splits > 1 ? peer_bytes_per_cycle : shared_bytes_per_cycle)) +
       problem.epilogue_cost / instructions_per_cycle / schedule.splits);
  const int64_t blocks = problem.batch * ceil_div(problem.rows, schedule.rows) *
                         ceil_div(problem.columns, schedule.columns) * schedule.splits;
  const double block = std::max({loading, multiplying, reading}) + steps * cycles_per_step + finishing +
                       (schedule.splits > 1 ? cycles_per_cluster : 0);
  return static_cast<double>(ceil_div(blocks, gpu.processors)) * block;
}

}  // namespace

int64_t MatmulSchedule::shared_bytes(DType dtype) const {
  return std::max(byte_size(dtype) * stages * (rows + columns) * depth,
                  byte_size(compute_type(dtype)) * depth_workers * rows * sums_pitch());
}

MatmulSchedule choose_schedule(const MatmulProblem& problem, const GpuLimits& gpu, const Knobs& knobs) {
  std::vector<std::pair<double, MatmulSchedule>> all;
  for (int rows : {16, 32, 64, 128})
    for (int columns : {16, 32, 64, 128})
      for (int splits = 1; splits <= (gpu.has_clusters ? 8 : 1); splits *= 2)
        if (const std::optional<MatmulSchedule> schedule = schedule_for(problem, gpu, rows, columns, splits))
          all.emplace_back(cycles_of(*schedule, problem, gpu), *schedule);
  require(!all.empty(), "no matmul tile fits blocks of {} threads and {} bytes", gpu.threads, gpu.shared_bytes);
  std::ranges::stable_sort(all, {}, &std::pair<double, MatmulSchedule>::first);
  std::vector<std::string> names;
  for (const auto& [cycles, schedule] : all)
    names.push_back(fmt::format("{}x{} by {}", schedule.rows, schedule.columns, schedule.splits));
  return all[knobs.pick("tile", std::move(names))].second;
}

}  // namespace fusee::kernel::simt
