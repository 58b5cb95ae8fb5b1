// Fetches packed weights into level 2 ahead of the tiles. A core reads half as fast again from four pages at once as
// from one, so each window of the weights is fetched as four strands.
#pragma once

#include "kernel/builder.h"

namespace fusee::kernel {

inline constexpr int strands = 4;
inline constexpr int64_t strand_bytes = 4096;
inline constexpr int64_t window_bytes = strands * strand_bytes;
/// A line of each strand.
inline constexpr int64_t burst_bytes = int64_t{strands} * 64;

/// A cursor that runs through the bytes of `words` has fetched a window by the time that it leaves it.
inline void fetch_bursts(Value words, Value cursor, int64_t count) {
  const Value within = (cursor & cursor.like(window_bytes - 1)) >> 2;
  const Value first = advance(words, (cursor & cursor.like(-window_bytes)) + within);
  for (int64_t burst = 0; burst < count; ++burst)
    for (int strand = 0; strand < strands; ++strand)
      prefetch(advance(first, strand * strand_bytes + burst * burst_bytes / strands), 2);
}

}  // namespace fusee::kernel
