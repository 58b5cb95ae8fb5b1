#include "compile/compile.h"

#include <fmt/core.h>

#include "backend/cpu/codegen.h"
#include "compile/cpu_key.h"
#include "compile/memory_plan.h"
#include "compile/steps.h"
#include "core/counters.h"
#include "core/log.h"

namespace fusee {

std::vector<std::string> instruction_sets() { return cpu::host_instruction_sets(); }

Program compile(Graph graph, const CompileOptions& options) {
  register_cpu_key();
  const cpu::InstructionSet set = options.instruction_set.empty() ? cpu::default_instruction_set()
                                                                  : cpu::instruction_set_named(options.instruction_set);
  run_passes(graph, options.passes);

  Stopwatch watch;
  auto [program, functions, kernel_count] = plan_steps(graph, set.target);
  const int64_t arena_bytes = plan_memory(program);
  log_line(fmt::format("{} steps, {} kernels, an arena of {} bytes: {:.1f} ms", program.steps.size(), kernel_count,
                       arena_bytes, watch.lap() * 1e3));
  program.code = cpu::generate_code(functions, set);
  log_line(
      fmt::format("{} bytes of {} code: {:.1f} ms", program.code.bytes.size(), set.target.name, watch.lap() * 1e3));

  counter("kernels_compiled") += static_cast<double>(kernel_count);
  counter("arena_bytes") += static_cast<double>(arena_bytes);
  return std::move(program);
}

}  // namespace fusee
