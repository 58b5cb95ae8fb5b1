#pragma once

#include "kernel/fusion/probe.h"

// The order in which a group without an anchor stores its elements.

namespace fusee::kernel {

/// The `copy` that a group ends in, or the places that its `update` writes to.
const Node& destination_of(const Group& group);

/// Whether the destination has a gather, an expand or a window, through which two elements may go to one place.
bool may_collide(const Group& group);

/// The dimensions of the destination in which two elements that go to one place may differ, whatever the indices hold.
Dims colliding_dims(const Group& group);

/// A destination's dimensions, from the outermost in memory to the innermost.
Dims order_in_memory(const Node& destination);

/// Whether a gather takes the same positions from many rows, along one dimension. In images those are seldom far apart.
bool resamples(const Node& gather);

/// Whether a gather of the result's shape has indices that change along `dim`, by more than arithmetic on positions.
bool gathers_along(const Group& group, int dim);

/// The loop along which a copy's operand is contiguous, if that is not the innermost one, along which it is written.
/// Loops that are known to be shorter than `shortest` do not count.
std::optional<size_t> loop_to_turn(const Evaluator& out, const Nest& nest, int64_t shortest);

}  // namespace fusee::kernel
