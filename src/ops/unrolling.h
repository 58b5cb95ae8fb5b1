#pragma once

#include "core/error.h"

namespace fusee {

/// For an operator that adds nodes to the graph for each of its parts.
inline int64_t checked_unrolling(int64_t count) {
  constexpr int64_t most = 1 << 16;
  require<Unsupported>(count <= most, "it has {} parts, and the limit is {}", count, most);
  return count;
}

}  // namespace fusee
