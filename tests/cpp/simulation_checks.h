#pragma once

#include <string>
#include <vector>

#include "compile/gpu/steps.h"

namespace fusee {

/// The target of a CUDA architecture, as in 90.
Target cuda(int architecture);
/// The least that OpenCL promises: no warps, and 32 KB of shared memory.
Target plain_gpu(int threads = 256);

/// The launches for a graph, after the passes.
GpuSteps gpu_steps_for(const std::string& text, const Target& target);

/// Expects the simulated GPU to give what the CPU does on seeded inputs, within `tolerance` of the largest value. The
/// graph is compiled once, and run with each of `sizes` in turn; by default, with the hints.
void expect_simulation_agrees(const std::string& text, const Target& target, double tolerance,
                              const std::vector<std::vector<int64_t>>& sizes = {{}});

}  // namespace fusee
