#pragma once

#include <mutex>

namespace fusee {

/// Makes a `fork` in another thread wait until this scope ends. A child has only the thread that forked, so a lock that
/// any other held, or a static variable that it was initialising, would stay locked for good.
///
/// Scopes may nest. The code inside must not wait for the thread that forks, so it must never call into Python.
class DelayFork {
 public:
  DelayFork();
  DelayFork(const DelayFork&) = delete;
  ~DelayFork();
};

/// Holds a mutex such that a forked child finds it unlocked.
class ForkSafeLock {
 public:
  explicit ForkSafeLock(std::mutex& mutex) : lock_(mutex) {}

 private:
  DelayFork delay_;
  std::lock_guard<std::mutex> lock_;
};

}  // namespace fusee
