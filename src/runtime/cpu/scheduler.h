#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/cpu/team_choice.h"
#include "runtime/cpu/threads.h"
#include "runtime/program.h"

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
  /// Whether even the smallest work goes to all threads, as it would within a larger model.
  bool always_wakes = false;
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
/// `seconds`, unless it is empty, receives the time of each. With a `choice`, which belongs to these launches and
/// sizes, the caller works alone if that is quicker than waking the team. The launches may be those of several `runs`.
std::optional<LaunchFault> run_launches(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                                        Team team, std::span<double> seconds = {}, TeamChoice* choice = nullptr,
                                        int64_t runs = 1);

struct TaskTime {
  double seconds = 0;
  /// What the task has prepared in its thread's scratch, for the next task to use; or -1.
  int64_t key = 0;
};

/// The time of each task of each launch, from which the speed on any number of threads can be predicted.
struct TaskProfile {
  /// Whether each task has to prepare its scratch, as the first one of a thread does.
  bool forgets_keys = false;
  std::vector<std::vector<TaskTime>> launches;
};

/// Runs the launches on the caller's thread, and adds them to the profile.
std::optional<LaunchFault> profile_launches(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                                            TaskProfile& profile);

/// What kernels import as `interrupt_import`.
int64_t is_run_interrupted(int64_t progress);

}  // namespace fusee
