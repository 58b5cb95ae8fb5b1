#pragma once

#include <chrono>

namespace fusee {

/// Sets the function that long runs and compiles call now and then, on the thread that started them. It cancels the
/// work by throwing, as on Ctrl-C. What it throws should be no `std::exception`, since those are taken for failures.
void set_interrupt_check(void (*check)());

/// Calls the interrupt check, if there is one, at most once per interval. Work that is shorter never calls it.
class InterruptPoller {
 public:
  static constexpr std::chrono::milliseconds interval{50};

  InterruptPoller();
  /// Takes a few nanoseconds until the check is due.
  void poll();

 private:
  std::chrono::nanoseconds due_;
};

/// The name of a function `int64_t(int64_t progress)` that a kernel whose single tasks are long may import. If it gives
/// 1, the run is interrupted, and the kernel's results are not read. The argument only keeps calls from being merged.
inline constexpr const char* interrupt_import = "fusee_is_interrupted";

/// Polls this thread's own InterruptPoller. The caller must hold no lock.
void poll_interrupts();

}  // namespace fusee
