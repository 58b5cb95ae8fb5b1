#include "core/interrupts.h"

#include <atomic>
#include <ctime>

namespace fusee {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};

/// This clock is good to a few milliseconds, and reading it is only a load from memory.
std::chrono::nanoseconds coarse_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

InterruptPoller::InterruptPoller() : due_(coarse_now() + interval) {}

void InterruptPoller::poll() {
  const auto check = interrupt_check.load(std::memory_order_relaxed);
  if (check == nullptr || coarse_now() < due_) return;
  check();
  due_ = coarse_now() + interval;
}

void poll_interrupts() {
  thread_local InterruptPoller poller;
  poller.poll();
}

}  // namespace fusee
