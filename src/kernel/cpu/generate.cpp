#include "kernel/cpu/generate.h"

#include <fmt/core.h>

#include "kernel/cpu/fft/fft.h"
#include "kernel/cpu/templates.h"

namespace fusee::kernel {

Kernel generate(const Group& group, size_t number, const Target& target, Subroutines& subroutines) {
  Emitter out(fmt::format("{}_{}", name_for(group), number), group, target, subroutines);
  if (group.is_fused) {
    emit_rows(out);
  } else if (group.anchor == nullptr) {
    group.cells() != nullptr ? emit_cells(out) : emit_loop_nest(out);
  } else if (group.anchor->op == Prim::matmul || group.anchor->op == Prim::packed_matmul) {
    emit_matmul(out);
  } else if (group.anchor->op == Prim::winograd) {
    emit_winograd(out);
  } else if (group.anchor->op == Prim::attention) {
    if (!emit_attention_step(out)) emit_attention(out);
  } else if (group.anchor->op == Prim::argsort || group.anchor->op == Prim::top_k) {
    emit_sort(out);
  } else if (group.anchor->op == Prim::segment_reduce) {
    emit_segment_reduce(out);
  } else if (group.anchor->op == Prim::fft) {
    emit_fft(out);
  } else if (group.anchor->op == Prim::convolution) {
    emit_depthwise(out);
  } else {
    emit_rows(out);
  }
  return {out.finish(), out.task_count(), out.scratch_bytes()};
}

}  // namespace fusee::kernel
