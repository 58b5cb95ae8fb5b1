#pragma once

#include "kernel/gpu/block.h"

namespace fusee::kernel::simt {

/// The launches that compute a group, in order. Most groups need one.
using Kernels = std::vector<Kernel>;

Kernels generate(const Group& group, const Target& target);

/// Elementwise, index and update work without an anchor.
Kernels generate_elementwise(const Group& group, const Target& target);
/// Reductions, scans, norms and softmax, and fused groups of them.
Kernels generate_rows(const Group& group, const Target& target);
Kernels generate_sort(const Group& group, const Target& target);
Kernels generate_matmul(const Group& group, const Target& target);
Kernels generate_attention(const Group& group, const Target& target);

}  // namespace fusee::kernel::simt
