#include "runtime/progress.h"

#include <thread>

namespace fusee {
namespace {

// A few microseconds cover the usual gap between threads. Yielding then costs little on an idle core, and hands a
// shared one to the thread that holds the last task. Sleeping is kept for long waits, as waking takes tens of
// microseconds.
constexpr int spins = 256;
constexpr int yields = 1024;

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
  wake_ups_.notify_all();
}

void Progress::wait_for(int64_t target) {
  for (int round = 0; round < spins + yields; ++round) {
    if (count_.load(std::memory_order_acquire) >= target) return;
    round < spins ? relax() : std::this_thread::yield();
  }
  ++sleepers_;
  for (int32_t seen = wake_ups_; count_ < target; seen = wake_ups_) wake_ups_.wait(seen);
  --sleepers_;
}

}  // namespace fusee
