#pragma once

#include <optional>
#include <span>

#include "runtime/program.h"
#include "runtime/threads.h"

namespace fusee {

/// A kernel step with its addresses and sizes filled in.
struct Launch {
  KernelFunction function = nullptr;
  void* const* buffers = nullptr;
  int64_t tasks = 0;
};

struct Team {
  ThreadLauncher launcher = launch_on_own_threads;
  int threads = 1;
};

struct Scratch {
  std::byte* data = nullptr;
  size_t bytes_per_thread = 0;
};

struct LaunchFault {
  size_t launch = 0;
  int fault = 0;
};

/// Runs the launches in order, waking the team once for all of them. Stops after a launch that faults.
/// Polls for interrupts between tasks, and throws what the check throws.
/// `seconds`, unless it is empty, receives the time of each.
std::optional<LaunchFault> run_launches(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                                        Team team, std::span<double> seconds = {});

/// What kernels import as `interrupt_import`.
int64_t is_run_interrupted(int64_t progress);

}  // namespace fusee
