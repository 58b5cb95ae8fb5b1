#pragma once

#include "graph/target.h"
#include "kernel/fusion/group.h"

namespace fusee::kernel::simt {

/// So many elements fill one access to the widest of the buffers that make up most of a group's traffic.
int widest_lanes(const Group& group, const Target& target);

/// The most lanes, up to `lanes`, that are known to divide `extent`.
int lanes_dividing(const Sym& extent, int lanes);

/// Fewer lanes, if a thread for each vector would leave processors idle: then the work is only waited for.
int lanes_to_spread(const Sym& elements, int lanes, const Target& target);

}  // namespace fusee::kernel::simt
