#include "core/interrupts.h"

#include <atomic>
#include <ctime>
#include <utility>

#include "core/cancellation.h"
#include "core/error.h"

namespace fusee {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local const std::atomic<bool>* cancellation = nullptr;

/// This clock is good to a few milliseconds, and reading it is only a load from memory.
std::chrono::nanoseconds coarse_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

CancellationScope::CancellationScope(const std::atomic<bool>& flag) : outer_(std::exchange(cancellation, &flag)) {}
CancellationScope::~CancellationScope() { cancellation = outer_; }

InterruptPoller::InterruptPoller() : due_(coarse_now() + interval) {}

void InterruptPoller::poll() {
  if (cancellation != nullptr && cancellation->load(std::memory_order_relaxed))
    fail<Cancelled>("fusee: the run was cancelled.");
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
