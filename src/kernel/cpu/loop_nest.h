// The forms that `emit_loop_nest` hands over to, and what they share with it.
#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

/// An update in which elements that differ only in the `colliding` dimensions may go to one place.
void emit_scatter(Emitter& out, const Probe& probe, const Dims& colliding);
/// Returns false, and emits nothing, unless the group is a copy that reads something which lies another way.
bool emit_turning_copy(Emitter& out, const Nest& nest);

/// Roughly, the instructions for one element.
int cost_of(const Group& group);
/// Fewer elements make a task when each costs more.
int64_t task_length(const Group& group);
/// `index` with the entries that a nest's loops stand for. Their counters are `counters` and then `more`.
Index placed(const Nest& nest, Index counters, const Index& more, const Shape& sizes, Index index = {});

}  // namespace fusee::kernel
