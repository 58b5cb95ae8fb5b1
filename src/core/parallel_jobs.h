#pragma once

#include <cstddef>

#include "core/function_ref.h"

namespace fusee {

/// Runs a compiler's jobs from 0 up to `count` on at most `threads` threads, the caller's among them. After a failure
/// or an interrupt no further job starts, and the exception is thrown when the running ones have ended.
///
/// Compilers have locks of their own, so a fork waits for the running jobs: see `DelayFork`.
void run_jobs(size_t count, size_t threads, FunctionRef<void(size_t)> job);

}  // namespace fusee
