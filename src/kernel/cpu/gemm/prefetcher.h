// Software prefetching into level 2, which the microkernels do a few lines at a time while they multiply. One core
// reads from level 3 at a tenth of the speed at which it computes, so it would otherwise wait for every line.
//
// There are two sources. The stream runs through contiguous memory ahead of the operand that passes by, which is most
// often the weights. The queue holds scattered segments: what the epilogue will touch, and what will be packed next.
#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

inline constexpr int64_t line_bytes = 64;
/// A microkernel prefetches once for so many steps along the depth.
inline constexpr int depth_per_turn = 8;
/// One entry of the queue, and one burst of the stream.
inline constexpr int64_t segment_bytes = 4 * line_bytes;
/// How far the stream runs ahead at least: a window, and the 2 KiB that memory delivers while it answers one request.
inline constexpr int64_t stream_lead = 18 << 10;

/// The template's side.
class Prefetcher {
 public:
  /// Spreads about `segments` of the queue over about `turns`.
  Prefetcher(Emitter& out, int64_t segments, int64_t turns);

  /// Queues what `touch` would read or write at the start of each segment of each line.
  void queue(const Range& lines, const Range& positions, DType dtype, FunctionRef<void(const Sym&, const Sym&)> touch);

  /// The next microkernels read from byte `position` of `base` on. They fetch `bytes` from `lead` further on, and from
  /// `stream_lead` more, while they do `work`, which is counted in turns times vectors of sums.
  void stream(Value base, const Sym& position, const Sym& lead, const Sym& bytes, const Sym& work);
  /// Fetches at once what the stream would have fetched on its way there.
  void start_stream(Value base, const Sym& position, const Sym& lead);
  void pause_stream();

  Value state() const { return state_; }

 private:
  Emitter& out_;
  Value state_;
};

/// A microkernel's side.
class PrefetchTurns {
 public:
  /// Each turn does `work` and fetches `bursts` from the stream.
  PrefetchTurns(Value state, int work, int bursts, bool reads_queue);

  void take(Value number) const;
  void finish() const;

 private:
  void fetch_from_queue(Value number) const;

  Value state_;
  int bursts_;
  bool reads_queue_;
  Value pace_;
  Variable cursor_;
};

}  // namespace fusee::kernel
