#include <algorithm>

#include "kernel/gpu/attention_tile.h"
#include "kernel/gpu/templates.h"

namespace fusee::kernel::simt {
namespace {

/// Fewer would not save the time that the second launch takes.
constexpr int64_t least_splits = 4;
constexpr int64_t most_splits = 64;
constexpr int threads_to_combine = 64;

/// Among how many blocks the keys of each tile are divided. It follows the sizes, since a cache grows after tracing.
Sym splits_for(const AttentionOperands& operands, const AttentionSchedule& schedule, const GpuLimits& gpu) {
  const Sym tiles =
      product(operands.batch) * ceil_div(operands.rows, schedule.rows) * ceil_div(operands.features, schedule.features);
  const Sym by_keys = operands.keys / (least_splits * schedule.keys_per_split) * least_splits;
  const bool may_grow = operands.queries.is_constant() && !operands.keys.is_constant();
  if (operands.is_causal() || 2 * tiles.hint() > gpu.processors || (by_keys.hint() == 0 && !may_grow)) return 1;
  const Sym splits = max(min(by_keys, min(2 * gpu.processors / tiles, most_splits)), 1);
  if (!splits.is_constant()) return splits;
  const Sym steps = ceil_div(operands.keys, schedule.keys);
  return steps.is_constant() ? ceil_div(steps, ceil_div(steps, splits)) : splits;
}

}  // namespace

Kernels generate_attention(const Group& group, const Target& target) {
  const AttentionOperands operands(group, target);
  const AttentionSchedule schedule = default_schedule(operands.problem(), *target.gpu);
  const Sym splits = splits_for(operands, schedule, *target.gpu);

  Block out(group, target, schedule.threads());
  const AttentionTile tile(out, operands, schedule, splits);
  schedule.uses_tensor_cores ? attend_with_tensor_cores(tile) : attend_with_plain_threads(tile);
  if (splits == 1) return {out.finish()};

  Block combining(group, target, std::min(threads_to_combine, target.gpu->threads));
  AttentionResults(combining, operands, splits).combine_splits();
  return {out.finish(), combining.finish()};
}

}  // namespace fusee::kernel::simt
