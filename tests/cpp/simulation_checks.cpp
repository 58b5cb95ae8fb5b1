#include "simulation_checks.h"

#include <gtest/gtest.h>

#include "compile/cpu/dispatch_key.h"
#include "core/environment.h"
#include "graph_checks.h"
#include "simulator/simulate.h"

namespace fusee {

Target cuda(int architecture) { return gpu::cuda_target(architecture).target; }

Target plain_gpu(int threads) {
  return gpu_target("a plain GPU", {.processors = 8, .threads = threads, .shared_bytes = 32 * 1024});
}

GpuSteps gpu_steps_for(const std::string& text, const Target& target) {
  register_cpu_key();
  Graph graph = runnable_graph(text);
  run_passes(graph, gpu_target("any", {}), {});
  return plan_gpu_steps(graph, target, !read_environment().matmul.empty());
}

void expect_simulation_agrees(const std::string& text, const Target& target, double tolerance,
                              const std::vector<std::vector<int64_t>>& sizes) {
  SCOPED_TRACE(target.name + "\n" + text);
  const std::string error = error_of([&] {
    const GpuSteps steps = gpu_steps_for(text, target);
    const Executable on_cpu(compile(runnable_graph(text), {}));
    const Graph graph = runnable_graph(text);
    for (const std::vector<int64_t>& values : sizes) {
      SCOPED_TRACE("sizes " + testing::PrintToString(values));
      expect_same_values(
          run_seeded(graph, values, [&](const Call& call) { simulator::simulate(steps, *target.gpu, call); }),
          run_seeded(graph, values, [&](const Call& call) { on_cpu.run(call); }), tolerance);
    }
  });
  EXPECT_EQ(error, "");
}

}  // namespace fusee
