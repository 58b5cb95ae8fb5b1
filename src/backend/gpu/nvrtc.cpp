#include "backend/gpu/nvrtc.h"

#include <dlfcn.h>
#include <sched.h>

#include <algorithm>

#include "backend/gpu/nvrtc_api.h"
#include "core/error.h"
#include "core/fork_safety.h"
#include "core/parallel_jobs.h"
#include "runtime/shared_library.h"

namespace fusee::gpu {
namespace {

Nvrtc load() {
  const SharedLibrary library({"libnvrtc.so.13", "libnvrtc.so.12"},
                              "NVRTC is not installed. It comes with PyTorch's wheels for CUDA 12 and 13");
  Nvrtc functions;
#define FUSEE_BIND(name, symbol, ...) library.bind(functions.name, #symbol);
  FUSEE_NVRTC_FUNCTIONS(FUSEE_BIND)
#undef FUSEE_BIND
  functions.directory = library.directory();
  functions.version(&functions.major, &functions.minor);
  // NVRTC asks for this one by its bare name, which finds a wheel's copy only if that is loaded already.
  const std::string builtins =
      fmt::format("{}/libnvrtc-builtins.so.{}.{}", library.directory(), functions.major, functions.minor);
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
  return functions;
}

const Nvrtc& nvrtc() {
  const DelayFork delay;
  static const Nvrtc functions = load();
  return functions;
}

bool is_at_least(int major, int minor) { return std::pair(nvrtc().major, nvrtc().minor) >= std::pair(major, minor); }

void check(int status) {
  if (status != 0) fail("fusee: NVRTC failed: {}", nvrtc().error_text(status));
}

template <class Bytes>
Bytes read(NvrtcProgram program, int (*size_of)(NvrtcProgram, size_t*), int (*get)(NvrtcProgram, char*)) {
  size_t size = 0;
  check(size_of(program, &size));
  Bytes bytes(size, {});
  if (size > 0) check(get(program, reinterpret_cast<char*>(bytes.data())));
  if constexpr (std::is_same_v<Bytes, std::string>) bytes.resize(std::min(size, bytes.find('\0')));
  return bytes;
}

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

CudaCode compile_cuda(const std::string& source, int architecture, std::span<const std::string> options) {
  NvrtcProgram program = nullptr;
  check(nvrtc().create(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr));
  const std::unique_ptr<NvrtcProgram, int (*)(NvrtcProgram*)> owner(&program, nvrtc().destroy);
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  std::vector<const char*> arguments{target.c_str(),    "--std=c++17",      "--fmad=false",
                                     "--prec-div=true", "--prec-sqrt=true", "--ftz=false"};
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const int status = nvrtc().compile(program, static_cast<int>(arguments.size()), arguments.data());
  std::string log = read<std::string>(program, nvrtc().log_size, nvrtc().log);
  if (status != 0)
    fail("fusee: NVRTC {}.{} could not compile for sm_{} ({}):\n{}", nvrtc().major, nvrtc().minor, architecture,
         nvrtc().error_text(status), log);
  return {read<std::vector<std::byte>>(program, nvrtc().binary_size, nvrtc().binary),
          read<std::string>(program, nvrtc().ptx_size, nvrtc().ptx), std::move(log)};
}

CudaCode inspect_cuda(const std::string& source, int architecture) {
  std::vector<std::string> options{"--ptxas-options=-v"};
  // What comes from NVRTC's cache comes without a report.
  if (is_at_least(12, 9)) options.emplace_back("--no-cache");
  return compile_cuda(source, architecture, options);
}

std::string nvrtc_directory() { return nvrtc().directory; }

void compile_for_cuda(std::span<DeviceFunction> functions, int architecture) {
  // The longest go first, so that no core is left with one at the end.
  std::vector<DeviceFunction*> order;
  for (DeviceFunction& function : functions)
    if (function.binary.empty()) order.push_back(&function);
  std::ranges::sort(order, std::greater(), [](const DeviceFunction* function) { return function->source.size(); });
  // NVRTC reads its built-in declarations for one program at a time, however many threads there are.
  std::vector<std::string> options;
  if (!order.empty() && is_at_least(12, 4)) options.emplace_back("--minimal");
  run_jobs(order.size(), usable_cores(), [&](size_t i) {
    try {
      order[i]->binary = compile_cuda(order[i]->source, architecture, options).binary;
    } catch (const Error& error) {
      fail("{}, in the kernel {}", error.what(), order[i]->name);
    }
  });
}

}  // namespace fusee::gpu
