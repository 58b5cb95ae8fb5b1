#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

/// Memory that the tiles fetch into level 2, a few lines at a time, while they multiply. One core reads from level 3 at
/// a tenth of the speed at which it computes, so packing and epilogues would otherwise wait for every line.
///
/// There are two streams: the broadcast rows of the next tile, and a list of segments that the task draws up.
class Lookahead {
 public:
  /// Steps along k between two turns of fetching.
  static constexpr int steps_per_turn = 8;
  static constexpr int64_t segment_bytes = 256;

  /// Spreads about `segments` over about `steps` steps of tiles.
  Lookahead(Emitter& out, int64_t segments, int64_t steps);

  /// Lists what `touch` would read or write at the start of each segment of each line.
  void add(const Range& lines, const Range& positions, DType dtype, FunctionRef<void(const Sym&, const Sym&)> touch);

  /// Describes the next tile's rows: `length` bytes of each, `stride` bytes apart, of which each of `calls` calls
  /// fetches a share. Returns the bytes from one call's share to the next.
  Sym follow_rows(const Sym& stride, const Sym& length, const Sym& calls, DType dtype);

  Value state() const { return state_; }

 private:
  Emitter& out_;
  Value state_;
};

/// A tile's side of a Lookahead.
class Fetcher {
 public:
  /// `distance` is the bytes from `rows` to this call's share of the next tile, or 0 if there is none to fetch.
  Fetcher(Value state, Value rows, Value distance);

  void take_turn(Value number) const;

 private:
  Value state_;
  Value follows_rows_;
  Variable ahead_;
  Variable side_;
};

}  // namespace fusee::kernel
