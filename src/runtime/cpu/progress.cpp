#include "runtime/cpu/progress.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

namespace fusee {
namespace {

// A few microseconds cover the usual gap between threads. Yielding then costs little on an idle core, and hands a
// shared one to the thread that holds the last task. Sleeping is kept for long waits, as waking takes tens of
// microseconds.
constexpr int spins = 256;
constexpr int yields = 1024;
constexpr int brief_spins = 24;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

void Progress::advance(int64_t amount) {
  count_ += amount;
  if (sleepers_ == 0) return;
  ++wake_ups_;
  // std::atomic's own waits have no timeout.
  syscall(SYS_futex, &wake_ups_, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

bool Progress::reaches_soon(int64_t target) const {
  for (int round = 0; round < brief_spins && !has_reached(target); ++round) relax();
  return has_reached(target);
}

void Progress::wait_for(int64_t target, FunctionRef<void()> meanwhile, const timespec* longest_sleep) {
  for (int round = 0; round < spins + yields; ++round) {
    if (has_reached(target)) return;
    round < spins ? relax() : std::this_thread::yield();
    if (round >= spins) meanwhile();
  }
  ++sleepers_;
  for (int32_t seen = wake_ups_; count_ < target; seen = wake_ups_) {
    syscall(SYS_futex, &wake_ups_, FUTEX_WAIT_PRIVATE, seen, longest_sleep);
    meanwhile();
  }
  --sleepers_;
}

void Progress::wait_for(int64_t target) {
  wait_for(target, [] {}, nullptr);
}

void Progress::wait_for(int64_t target, FunctionRef<void()> meanwhile) {
  constexpr timespec longest_sleep{.tv_nsec = 20'000'000};
  wait_for(target, meanwhile, &longest_sleep);
}

}  // namespace fusee
