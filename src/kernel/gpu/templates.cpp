#include "kernel/gpu/templates.h"

namespace fusee::kernel::simt {

Kernels generate(const Group& group, const Target& target) {
  if (group.is_fused) return generate_rows(group, target);
  if (group.anchor == nullptr) return generate_elementwise(group, target);
  switch (group.anchor->op) {
    case Prim::matmul:
      return generate_matmul(group, target);
    case Prim::attention:
      return generate_attention(group, target);
    case Prim::argsort:
      return generate_sort(group, target);
    default:
      return generate_rows(group, target);
  }
}

}  // namespace fusee::kernel::simt
