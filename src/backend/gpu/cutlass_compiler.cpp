#include "backend/gpu/cutlass_compiler.h"

#include <dlfcn.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

#include "backend/gpu/nvrtc.h"
#include "core/error.h"
#include "core/fork_safety.h"
#include "core/interrupts.h"
#include "core/join.h"

namespace fusee::gpu {
namespace {

bool exists(const std::string& path) { return access(path.c_str(), R_OK) == 0; }

/// The folders of Python packages that hold Fusee and NVRTC.
std::vector<std::string> package_roots() {
  std::vector<std::string> roots;
  if (Dl_info info; dladdr(reinterpret_cast<void*>(&compile_cutlass), &info) != 0) {
    const std::string module = info.dli_fname;
    roots.push_back(module.substr(0, module.rfind('/')) + "/..");
  }
  roots.push_back(nvrtc_directory() + "/../../..");
  return roots;
}

/// CUTLASS's headers, and those that these include.
struct Headers {
  /// NVRTC's options for their folders.
  std::vector<std::string> options;
  std::set<std::string> missing;
};

Headers find_headers() {
  std::vector<std::string> folders;
  for (const std::string& root : package_roots())
    for (const char* package : {"cutlass_library/source", "nvidia/cuda_runtime", "nvidia/cuda_cccl", "nvidia/cu13"})
      folders.push_back(fmt::format("{}/{}/include", root, package));
  folders.insert(folders.end(), {nvrtc_directory() + "/../include", "/usr/local/cuda/include"});

  std::vector<std::string> options;
  std::set<std::string> missing{"cutlass/cutlass.h", "cuda/std/type_traits", "crt/mma.h"};
  for (const std::string& folder : folders) {
    for (const std::string& each : {folder, folder + "/cccl"}) {
      if (exists(each)) options.push_back("--include-path=" + each);
      std::erase_if(missing, [&](const std::string& header) { return exists(fmt::format("{}/{}", each, header)); });
    }
  }
  return {options, missing};
}

}  // namespace

bool has_cutlass() { return find_headers().missing.empty(); }

void compile_cutlass(std::span<DeviceFunction> instances, int architecture) {
  static std::mutex mutex;
  for (DeviceFunction& instance : instances) {
    poll_interrupts();
    const ForkSafeLock lock(mutex);
    static std::map<std::pair<std::string, int>, std::vector<std::byte>> binaries;
    std::vector<std::byte>& binary = binaries[{instance.name, architecture}];
    if (binary.empty()) {
      auto [options, missing] = find_headers();
      require(missing.empty(),
              "fusee: FUSEE_MATMUL is cutlass, but its headers are missing ({}). Install fusee[cutlass].",
              join(missing));
      options.emplace_back("--device-as-default-execution-space");
      binary = compile_cuda(instance.source, architecture, options).binary;
    }
    instance.binary = binary;
  }
}

}  // namespace fusee::gpu
