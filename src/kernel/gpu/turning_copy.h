#pragma once

#include "kernel/fusion/probe.h"
#include "kernel/gpu/block.h"

namespace fusee::kernel::simt {

/// If the group is a copy that reads along one loop of `nest` and writes along another, passes it through tiles of
/// shared memory, so that both sides are coalesced. Otherwise it emits nothing and returns false.
bool emit_turning_copy(Block& out, const Nest& nest);

}  // namespace fusee::kernel::simt
