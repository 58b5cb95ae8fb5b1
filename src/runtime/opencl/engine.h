#pragma once

#include "runtime/device.h"
#include "runtime/opencl/api.h"

namespace fusee::opencl {

struct Context {
  cl_device_id device = nullptr;
  cl_context handle = nullptr;
  bool shares_memory = false;
  size_t largest_buffer = 0;
  /// A kernel with more takes them in a bundle.
  size_t most_parameters = 0;
  /// All calls share it. With one each, PoCL 3.1 aborts when threads run a kernel at different sizes at once.
  cl_command_queue queue = nullptr;
  /// For the calls that time their steps, since a queue that can costs some drivers time at each launch.
  cl_command_queue timing_queue = nullptr;

  bool needs_bundle(const LaunchStep& step) const {
    return step.buffers.size() + step.integers.size() > most_parameters;
  }
};

/// `code` holds all of the program's functions, built.
std::unique_ptr<Engine> make_engine(const Context& context, Owned<cl_program> code, const Program& program,
                                    const LoadOptions& options);

}  // namespace fusee::opencl
