#pragma once

#include "kernel/fusion/evaluator.h"

namespace fusee::kernel::simt {

/// One launch. Its pointer parameters are numbered as `buffers`, and its integer ones as `integers`.
struct Kernel {
  /// Entries of `buffers` that are not the number of one of the group's inputs, or of its result after them.
  static constexpr int scratch = -1;
  static constexpr int fault = -2;

  Function function;
  int threads = 0;
  Sym blocks;
  /// So many neighbouring blocks form a cluster.
  int cluster = 1;
  /// The device's compiler leaves registers for so many blocks on a processor.
  int resident_blocks = 1;
  int64_t shared_bytes = 0;
  Sym scratch_bytes;
  std::vector<int> buffers;
  std::vector<LaunchInteger> integers;
  /// What it assumes of the sizes.
  std::vector<Guard> guards;
};

/// Builds the function that each thread of a GPU runs.
///
/// Offsets are simplified by the ranges of their symbols, so a position that may lie past the end of its dimension
/// goes through `within` or `clamped` before it indexes a tensor.
class Block : public Evaluator {
 public:
  Block(const Group& group, const Target& target, int threads);

  const GpuLimits& gpu;
  const int threads;

  /// This thread's place in a grid that has as many places as the block has threads.
  Index thread_in(const Shape& grid);
  /// Cuts the work into a grid of blocks, and gives this block's place in it. Called once.
  Index block_in(const Shape& grid, int cluster = 1);
  /// Runs `body` only if `position`, which is not negative, is below `extent`. No barrier may be inside.
  void within(const Sym& position, const Sym& extent, Body body);
  /// The position, or the last one below `extent`.
  Sym clamped(const Sym& position, const Sym& extent);
  void when(Value condition, FunctionRef<void()> body) { branch(condition, body); }

  /// Memory of this block's own, aligned to 128 bytes.
  Buffer shared(DType dtype, int64_t elements);
  /// Memory that lasts from one launch of a group to the next. Each must ask for the same pieces in the same order.
  Buffer scratch(DType dtype, const Sym& elements);
  void barrier() { intrinsic(Intrinsic::barrier); }
  /// Until here, the kernel reads only settled inputs and writes no global memory. If this is never called, it waits
  /// before all else. Every thread must come here.
  void await_predecessor();

  /// Makes the program serve only sizes for which this holds, as it must in the traced example.
  void assume_at_most(const Sym& size, int64_t limit);

  Kernel finish();

 private:
  Value pointer_parameter(int buffer);

  Kernel kernel_;
  Sym thread_;
  Value scratch_;
  size_t first_wait_ = 0;
};

/// Four blocks of this many threads fill a multiprocessor. Kernels with equal blocks can share a launch.
inline int usual_threads(const Target& target) { return std::min(256, target.gpu->threads); }

}  // namespace fusee::kernel::simt
