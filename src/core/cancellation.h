#pragma once

#include <atomic>

namespace fusee {

/// While it lives, this thread's polls for interrupts throw Cancelled once another thread has set `flag`.
class CancellationScope {
 public:
  explicit CancellationScope(const std::atomic<bool>& flag);
  CancellationScope(const CancellationScope&) = delete;
  ~CancellationScope();

 private:
  const std::atomic<bool>* outer_;
};

}  // namespace fusee
