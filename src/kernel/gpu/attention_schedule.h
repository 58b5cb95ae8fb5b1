#pragma once

#include "core/dtype.h"
#include "graph/target.h"

namespace fusee::kernel::simt {

/// The sizes are those of the traced example.
struct AttentionProblem {
  DType dtype = DType::f32;
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t keys = 1;
  /// The size of a key, and that of a value.
  int64_t depth = 1;
  int64_t features = 1;
  bool has_fixed_keys = true;
  bool has_mask = false;
  /// The mask is bool, and where it is false a key has no weight.
  bool mask_hides = false;
};

/// A block takes `rows` queries and `features` of their results, and goes through the keys in steps of `keys`.
/// Its workers are warps if it uses tensor cores, and else threads.
struct AttentionSchedule {
  bool uses_tensor_cores = false;
  int rows = 0;
  int keys = 0;
  int features = 0;
  /// So much of a query and of a key is in shared memory at a time. Tensor cores need all of it.
  int depth = 0;
  int row_workers = 1;
  int key_workers = 1;
  /// With one stage, tensor cores take all keys in a single step.
  int stages = 1;
  /// Warps wait for the mask, and leave out steps of which it hides all.
  bool skips_hidden_steps = false;
  /// A block first reads its part of the mask, and stops after the last key that it shows, as in a cache.
  bool finds_last_key = false;
  /// Blocks that would leave processors idle split the keys, into shares of at least this many.
  int keys_per_split = 0;

  int threads() const { return row_workers * key_workers * (uses_tensor_cores ? warp_size : 1); }
  /// The padding spreads the rows over the banks.
  int sums_pitch() const { return features + 8; }
  int weights_pitch() const { return keys + 4; }
  int64_t shared_bytes(DType dtype) const;
};

AttentionSchedule default_schedule(const AttentionProblem& problem, const GpuLimits& gpu);

}  // namespace fusee::kernel::simt
