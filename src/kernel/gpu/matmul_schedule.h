#pragma once

#include "graph/sites.h"
#include "graph/target.h"

namespace fusee::kernel::simt {

/// A product's sizes in the traced example.
struct MatmulProblem {
  DType dtype = DType::f32;
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t depth = 1;
  /// Whether both operands can be copied in the background.
  bool streams = true;
  /// Instructions per element of the result.
  int epilogue_cost = 0;
};

struct MatmulSchedule {
  bool uses_tensor_cores = false;
  /// A block's part of the result, and how far along the depth one stage of shared memory reaches.
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int stages = 0;
  /// A block's workers as a grid. With tensor cores a worker is a warp, and otherwise a thread.
  int row_workers = 0;
  int column_workers = 0;
  int depth_workers = 0;
  /// So many blocks, as a cluster, each take a share of the depth.
  int splits = 1;

  int threads() const { return row_workers * column_workers * depth_workers * (uses_tensor_cores ? warp_size : 1); }
  /// The distance between rows of sums in shared memory, which spreads a warp's stores over all banks.
  int sums_pitch() const { return columns + 8; }
  int64_t shared_bytes(DType dtype) const;
};

MatmulSchedule choose_schedule(const MatmulProblem& problem, const GpuLimits& gpu, const Knobs& knobs);

}  // namespace fusee::kernel::simt
