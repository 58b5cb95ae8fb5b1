#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

/// Elementwise, index and update work without an anchor.
void emit_loop_nest(Emitter& out);
/// Reductions, scans, norms and softmax, and fused groups of them.
void emit_rows(Emitter& out);
/// Quantises activations that no anchor of the group makes.
void emit_cells(Emitter& out);
void emit_depthwise(Emitter& out);
void emit_sort(Emitter& out);
void emit_segment_reduce(Emitter& out);
void emit_matmul(Emitter& out);
void emit_winograd(Emitter& out);
void emit_attention(Emitter& out);
/// Returns false, and emits nothing, unless there is one query, and the features of keys and values are contiguous.
bool emit_attention_step(Emitter& out);

/// About this many elements make a task of simple work: a microsecond or two, against some 20 ns to hand it out.
inline constexpr int64_t elements_per_task = 8192;

inline int64_t pick_task_length(const Group& group, int64_t usual) {
  return group.knobs.pick("task", usual, {usual / 4, usual * 4, usual * 16});
}

}  // namespace fusee::kernel
