// Fetches packed weights into level 2 ahead of the tiles. A core reads half as fast again from four pages at once as
// from one, so each window of the weights is fetched as four strands.
#pragma once

#include "kernel/ir/builder.h"

namespace fusee::kernel {

inline constexpr int strands = 4;
inline constexpr int64_t strand_bytes = 4096;
inline constexpr int64_t window_bytes = strands * strand_bytes;
inline constexpr int64_t line_bytes = 64;
/// A line of each strand.
inline constexpr int64_t burst_bytes = strands * line_bytes;

/// A cursor that runs through the bytes of `words` has fetched a window by the time that it leaves it.
inline void fetch_bursts(Value words, Value cursor, int64_t count) {
  const Value within = quotient(cursor & cursor.like(window_bytes - 1), cursor.like(strands));
  const Value first = advance(words, (cursor & cursor.like(-window_bytes)) + within);
  for (int64_t burst = 0; burst < count; ++burst)
    for (int strand = 0; strand < strands; ++strand)
      prefetch(advance(first, strand * strand_bytes + burst * line_bytes), 2);
}

/// Not for a tile of vectors: with a loop in its steps, LLVM spills its sums.
inline void fetch_between(Value words, Value from, Value to) {
  const Value size = from.like(burst_bytes);
  words.builder->repeat(quotient(from, size), quotient(to, size),
                        [&](Value burst) { fetch_bursts(words, burst * size, 1); });
}

}  // namespace fusee::kernel
