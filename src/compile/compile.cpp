#include "compile/compile.h"

#include <fmt/core.h>

#include "backend/cpu/targets.h"
#include "compile/cpu_key.h"
#include "compile/cpu_program.h"
#include "compile/gpu_program.h"
#include "compile/memory_plan.h"
#include "core/counters.h"
#include "core/error.h"
#include "core/log.h"

namespace fusee {

std::vector<std::string> instruction_sets() { return cpu::host_instruction_sets(); }

Program compile(Graph graph, const CompileOptions& options) {
  register_cpu_key();
  PassOptions passes = options.passes;
  passes.for_gpu = options.gpu.has_value();
  run_passes(graph, passes);
  Program program = options.gpu ? gpu_program(graph, *options.gpu) : cpu_program(graph, options.instruction_set);
  require<Unsupported>(graph.linked_kernels.empty() || program.device != DeviceKind::cuda,
                       "a CUDA program cannot call a native kernel, which works on the host's memory");
  program.linked_kernels = graph.linked_kernels;
  const int64_t arena_bytes = plan_memory(program);
  log_line(fmt::format("an arena of {} bytes", arena_bytes));
  counter("arena_bytes") += static_cast<double>(arena_bytes);
  return program;
}

}  // namespace fusee
