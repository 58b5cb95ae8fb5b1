#pragma once

#include "core/function_ref.h"

namespace fusee {

/// The hook through which the runtime takes threads. It calls `work(thread)` on up to `threads` threads, the caller's
/// among them as thread 0, and returns when all have. Results do not depend on how many really take part.
using ThreadLauncher = void (*)(int threads, FunctionRef<void(int)> work);

/// The runtime's own threads: a pool for each calling thread, so that callers never wait for each other.
void launch_on_own_threads(int threads, FunctionRef<void(int)> work);

/// A second such pool, for work of a few microseconds. A larger team would take longer than that to meet, and OpenMP
/// makes a system call each time.
void launch_on_few_threads(int threads, FunctionRef<void(int)> work);

/// The OpenMP team that the process has already loaded, whose spinning threads would fight a second pool.
/// Uses the runtime's own threads if there is none, and in a forked child, where OpenMP hangs.
void launch_on_openmp(int threads, FunctionRef<void(int)> work);

}  // namespace fusee
