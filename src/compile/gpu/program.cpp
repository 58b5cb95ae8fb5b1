#include "compile/gpu/program.h"

#include <fmt/core.h>

#include "backend/gpu/cutlass_compiler.h"
#include "backend/gpu/nvrtc.h"
#include "backend/gpu/source.h"
#include "compile/gpu/steps.h"
#include "core/counters.h"
#include "core/dump.h"
#include "core/log.h"

namespace fusee {
namespace {

std::string launches_as_text(const Program& program) {
  std::string text;
  for (const Step& step : program.steps) {
    const auto* launch = std::get_if<LaunchStep>(&step);
    if (launch == nullptr) {
      text += "(not a generated kernel)\n";
      continue;
    }
    const DeviceFunction& function = program.device_functions[launch->function];
    text += fmt::format("{}: {} blocks of {} threads and {} bytes\n", function.name, launch->blocks.str(),
                        function.threads, function.shared_bytes);
  }
  return text;
}

}  // namespace

Program gpu_program(const Graph& graph, const gpu::DeviceTarget& device, const Planning& planning) {
  Stopwatch watch;
  auto [program, kernels] = plan_gpu_steps(graph, device.target, device.dialect == gpu::Dialect::cuda, planning);
  if (planning.stops_before_code) return std::move(program);
  gpu::compile_cutlass(program.device_functions, device.architecture);
  program.device = device.dialect == gpu::Dialect::cuda ? DeviceKind::cuda : DeviceKind::opencl;
  for (kernel::simt::Kernel& kernel : kernels) {
    kernel.function.name += fmt::format("_{}", program.device_functions.size());
    program.device_functions.push_back({.name = kernel.function.name,
                                        .source = gpu::source_of(kernel, device.dialect),
                                        .threads = kernel.threads,
                                        .shared_bytes = kernel.shared_bytes,
                                        .starts_early = device.target.gpu->has_clusters});
  }
  static std::atomic<int> programs{0};
  Dump dump(fmt::format("kernels{:03}", programs++));
  for (const DeviceFunction& function : program.device_functions)
    dump.write(function.name + (program.device == DeviceKind::cuda ? ".cu" : ".cl"), function.source);
  if (dump.is_on()) dump.write("launches.txt", launches_as_text(program));
  log_line(fmt::format("{} steps, {} kernels: {:.1f} ms", program.steps.size(), kernels.size(), watch.lap() * 1e3));
  counter("kernels_compiled") += static_cast<double>(kernels.size());
  if (program.device == DeviceKind::cuda) {
    gpu::compile_for_cuda(program.device_functions, device.architecture);
    log_line(fmt::format("{} code: {:.1f} ms", device.target.name, watch.lap() * 1e3));
  }
  return std::move(program);
}

}  // namespace fusee
