#pragma once

#include <span>

#include "runtime/program.h"

namespace fusee::gpu {

struct CudaCode {
  std::vector<std::byte> binary;
  std::string ptx;
  /// The compilers' messages.
  std::string log;
};

/// Compiles for exactly this architecture, with IEEE arithmetic and no contraction. `options` are NVRTC's.
CudaCode compile_cuda(const std::string& source, int architecture, std::span<const std::string> options = {});

/// The same, and the log says how many registers and how much stack each function needs, and what it spills.
CudaCode inspect_cuda(const std::string& source, int architecture);

/// Where the library lies.
std::string nvrtc_directory();

/// Gives each function the machine code for its source, using all of the host's cores.
void compile_for_cuda(std::span<DeviceFunction> functions, int architecture);

}  // namespace fusee::gpu
