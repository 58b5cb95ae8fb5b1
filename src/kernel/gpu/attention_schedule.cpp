#include "kernel/gpu/attention_schedule.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace fusee::kernel::simt {
namespace {

constexpr int fragment_side = 16;
constexpr int most_warps = 8;
/// A thread then holds 128 sums.
constexpr int largest_head = 256;
/// Two blocks then fit a multiprocessor, or one beside a block of the next kernel.
constexpr int64_t most_shared_bytes = 100 * 1024;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The multiple of `unit` that cuts `size` most evenly into the fewest parts of at most `most`.
int even_part(int64_t size, int unit, int most) {
  size = std::max<int64_t>(size, 1);
  return static_cast<int>(ceil_div(ceil_div(size, ceil_div(size, most)), unit) * unit);
}

int64_t blocks_of(const AttentionProblem& problem, const AttentionSchedule& schedule) {
  return problem.batch * ceil_div(problem.rows, schedule.rows) * ceil_div(problem.features, schedule.features);
}

/// Each block loads all keys, so a second one on a processor doubles the wait: rows grow until none has two.
void choose_rows(AttentionSchedule& schedule, const AttentionProblem& problem, int least, int most, int64_t blocks) {
  schedule.rows = least;
  while (schedule.rows < std::min<int64_t>(most, problem.rows) && blocks_of(problem, schedule) > blocks)
    schedule.rows *= 2;
}

/// With fewer keys, reading the mask twice costs more than it can save.
bool may_have_empty_end(const AttentionProblem& problem) {
  return problem.mask_hides && (problem.keys >= 512 || !problem.has_fixed_keys);
}

AttentionSchedule for_tensor_cores(const AttentionProblem& problem, const GpuLimits& gpu) {
  AttentionSchedule schedule{.uses_tensor_cores = true,
                             .features = even_part(problem.features, fragment_side, largest_head),
                             .depth = even_part(problem.depth, fragment_side, largest_head),
                             .keys_per_split = 256};
  const int64_t keys = problem.has_fixed_keys ? problem.keys : std::max<int64_t>(problem.keys, 128);
  const int head = std::max(schedule.features, schedule.depth);
  choose_rows(schedule, problem, fragment_side, 64, gpu.processors);
  const bool fills_device = blocks_of(problem, schedule) > 2 * gpu.processors;
  schedule.row_workers = schedule.rows / fragment_side;
  // Long sequences are bound by reading keys from shared memory, which two strips of rows for each warp halve.
  // A mask's entries would not fit the registers then.
  if (fills_device && keys >= 1024 && problem.rows >= 128 && head <= 128 && !problem.has_mask) schedule.rows *= 2;
  schedule.skips_hidden_steps = problem.mask_hides && keys >= 512 && problem.rows > fragment_side;
  schedule.finds_last_key = may_have_empty_end(problem) && problem.rows <= fragment_side;

  // Each worker's sums pass through shared memory, which takes longer than a fifth worker would save.
  const auto useful_workers =
      static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(keys / fragment_side, 1, 4)));
  const int64_t budget = std::min(gpu.shared_bytes, most_shared_bytes);
  for (int workers = fills_device ? 1 : std::min(useful_workers, most_warps / schedule.row_workers); workers > 0;
       workers /= 2) {
    for (int share = head * schedule.rows / schedule.row_workers > 128 * fragment_side ? 32 : 64;
         share >= fragment_side; share /= 2) {
      schedule.key_workers = workers;
      schedule.keys = even_part(keys, workers * fragment_side, workers * share);
      schedule.stages = problem.has_fixed_keys && keys <= schedule.keys ? 1 : 2;
      if (schedule.shared_bytes(problem.dtype) <= budget) return schedule;
    }
  }
  fail("no attention tile fits {} bytes of shared memory", gpu.shared_bytes);
}

AttentionSchedule for_plain_threads(const AttentionProblem& problem, const GpuLimits& gpu) {
  constexpr int side = 16;
  AttentionSchedule schedule{.keys = even_part(problem.has_fixed_keys ? problem.keys : 64, side, 64),
                             .features = even_part(problem.features, side, 128),
                             .depth = even_part(problem.depth, 8, 128),
                             .key_workers = std::min(side, gpu.threads),
                             .finds_last_key = may_have_empty_end(problem),
                             .keys_per_split = 64};
  const int most_row_workers = std::min(side, gpu.threads / schedule.key_workers);
  choose_rows(schedule, problem, 8, 4 * most_row_workers, 2 * gpu.processors);
  // Fewer features come last, since then several blocks work out the same scores.
  const std::pair<int*, int> limits[] = {{&schedule.keys, 32},  {&schedule.rows, 32},     {&schedule.keys, 16},
                                         {&schedule.rows, 16},  {&schedule.depth, 64},    {&schedule.rows, 8},
                                         {&schedule.depth, 32}, {&schedule.features, 64}, {&schedule.features, 16}};
  for (const auto& [size, limit] : limits)
    if (schedule.shared_bytes(problem.dtype) > std::min(gpu.shared_bytes, most_shared_bytes))
      *size = std::min(*size, limit);
  schedule.row_workers = std::min(schedule.rows, most_row_workers);
  return schedule;
}

}  // namespace

int64_t AttentionSchedule::shared_bytes(DType dtype) const {
  const int64_t tiles = byte_size(dtype) * (rows * depth + stages * keys * (depth + features));
  const int64_t sum_bytes = byte_size(compute_type(dtype));
  // The most threads that a block has exchange a word each.
  const int64_t search = finds_last_key ? most_warps * warp_size * byte_size(DType::i32) : 0;
  return uses_tensor_cores ? std::max(tiles, sum_bytes * key_workers * rows * sums_pitch())
                           : tiles + sum_bytes * rows * (weights_pitch() + key_workers) + search;
}

AttentionSchedule default_schedule(const AttentionProblem& problem, const GpuLimits& gpu) {
  return is_half(problem.dtype) && gpu.has_tensor_cores && problem.depth <= largest_head
             ? for_tensor_cores(problem, gpu)
             : for_plain_threads(problem, gpu);
}

}  // namespace fusee::kernel::simt
