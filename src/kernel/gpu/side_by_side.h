#pragma once

#include <span>

#include "kernel/gpu/block.h"

namespace fusee::kernel::simt {

/// A kernel that runs `count` times, each time on other buffers.
struct Repeats {
  const Kernel* kernel = nullptr;
  int count = 0;

  auto operator<=>(const Repeats&) const = default;
};

inline bool can_share_launch(const Kernel& a, const Kernel& b) {
  return a.threads == b.threads && a.cluster == b.cluster;
}

/// One kernel whose blocks are those of all these, and whose pointer parameters are all of theirs in order.
Kernel side_by_side(std::span<const Repeats> parts);

}  // namespace fusee::kernel::simt
