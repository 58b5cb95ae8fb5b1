#pragma once

#include "compile/planning.h"
#include "graph/graph.h"
#include "kernel/gpu/block.h"
#include "runtime/program.h"

namespace fusee {

/// A program that still lacks its memory plan, and has only CUTLASS's instances among its device functions.
struct GpuSteps {
  Program program;
  /// As the launches number them, after those instances.
  std::vector<kernel::simt::Kernel> kernels;
};

/// The launches for a graph that has been through the passes. Identical kernels are generated once.
GpuSteps plan_gpu_steps(const Graph& graph, const Target& target, bool may_use_cuda_libraries = false,
                        const Planning& planning = {});

}  // namespace fusee
