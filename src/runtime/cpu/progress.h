#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>

#include "core/function_ref.h"

namespace fusee {

/// A count that only rises, and that threads can wait on: they spin briefly, then yield, then sleep.
class alignas(64) Progress {
 public:
  void advance(int64_t amount);
  bool has_reached(int64_t target) const { return count_.load(std::memory_order_acquire) >= target; }
  /// Spins for some hundred nanoseconds at most.
  bool reaches_soon(int64_t target) const;
  void wait_for(int64_t target);
  /// The same, but a long wait calls `meanwhile` at least every 20 ms. That must not throw.
  void wait_for(int64_t target, FunctionRef<void()> meanwhile);

 private:
  void wait_for(int64_t target, FunctionRef<void()> meanwhile, const timespec* longest_sleep);

  std::atomic<int64_t> count_{0};
  std::atomic<int32_t> sleepers_{0};
  std::atomic<int32_t> wake_ups_{0};
};

}  // namespace fusee
