#include "runtime/scheduler.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <utility>

#include "core/interrupts.h"
#include "core/log.h"
#include "runtime/progress.h"

namespace fusee {
namespace {

// Each thread owns a contiguous share of a launch's tasks, since neighbours use the same data. It takes them from the
// front; a thread that has run out takes from the back of another's share. The barrier between launches counts finished
// tasks, not threads, so a thread that the system has not scheduled holds up nobody.
struct alignas(64) Share {
  /// Tasks taken from the front in the low half, from the back in the high half.
  std::atomic<uint64_t> taken{0};
};

class Region;

struct Worker {
  Region* region = nullptr;
  int thread = 0;
};

thread_local Worker this_worker;

class Region {
 public:
  Region(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch, int threads,
         std::span<double> seconds)
      : launches_(launches),
        sizes_(sizes),
        scratch_(scratch),
        threads_(threads),
        seconds_(seconds),
        shares_(launches.size() * threads),
        faults_(launches.size()) {}

  void work(int thread) {
    const Worker outer = std::exchange(this_worker, {this, thread});
    run_all(thread);
    this_worker = outer;
  }

  /// Only thread 0, which is the caller's, polls for interrupts. The others learn of one from it.
  bool should_stop(int thread) {
    if (thread == 0 && !interrupt_) {
      try {
        poller_.poll();
      } catch (...) {
        interrupt_ = std::current_exception();
        is_stopped_ = true;
      }
    }
    return is_stopped_.load(std::memory_order_relaxed);
  }

  std::optional<LaunchFault> outcome() const {
    if (interrupt_) std::rethrow_exception(interrupt_);
    const auto found = std::ranges::find_if(faults_, [](int32_t fault) { return fault != 0; });
    if (found == faults_.end()) return std::nullopt;
    return LaunchFault{static_cast<size_t>(found - faults_.begin()), *found - 1};
  }

 private:
  void run_all(int thread) {
    std::byte* scratch = scratch_.data + thread * scratch_.bytes_per_thread;
    int64_t tasks_so_far = 0;
    std::optional<Stopwatch> watch;
    if (thread == 0 && !seconds_.empty()) watch.emplace();
    for (size_t position = 0; position < launches_.size(); ++position) {
      constexpr int64_t nothing_prepared = -1;
      std::memcpy(scratch, &nothing_prepared, sizeof nothing_prepared);
      int64_t finished = 0;
      for (int i = 0; i < threads_; ++i) finished += drain(position, thread, (thread + i) % threads_, scratch);
      if (finished > 0) finished_.advance(finished);
      // Nobody waits for the tasks that this leaves: a thread waits only if it has seen every task taken.
      if (is_stopped_) return;
      tasks_so_far += launches_[position].tasks;
      thread == 0 ? finished_.wait_for(tasks_so_far, [&] { should_stop(0); }) : finished_.wait_for(tasks_so_far);
      if (watch) seconds_[position] = watch->lap();
      if (faults_[position] != 0) return;
    }
  }

  int64_t drain(size_t position, int thread, int owner, std::byte* scratch) {
    const bool from_front = thread == owner;
    const Launch& launch = launches_[position];
    const int64_t begin = (launch.tasks * owner + threads_ - 1) / threads_;
    const int64_t end = (launch.tasks * (owner + 1) + threads_ - 1) / threads_;
    if (begin == end) return 0;
    std::atomic<uint64_t>& taken = shares_[position * threads_ + owner].taken;
    for (int64_t finished = 0;; ++finished) {
      if (should_stop(thread)) return finished;
      const uint64_t before = taken.fetch_add(from_front ? 1 : uint64_t{1} << 32, std::memory_order_relaxed);
      const auto front = static_cast<int64_t>(before & 0xffffffff);
      const auto back = static_cast<int64_t>(before >> 32);
      if (front + back >= end - begin) return finished;
      launch.function(launch.buffers, sizes_, from_front ? begin + front : end - 1 - back, scratch, &faults_[position]);
    }
  }

  std::span<const Launch> launches_;
  const int64_t* sizes_;
  Scratch scratch_;
  int threads_;
  std::span<double> seconds_;
  std::vector<Share> shares_;
  std::vector<int32_t> faults_;
  std::atomic<bool> is_stopped_ = false;
  Progress finished_;
  InterruptPoller poller_;
  std::exception_ptr interrupt_;
};

}  // namespace

int64_t is_run_interrupted(int64_t) {
  return this_worker.region != nullptr && this_worker.region->should_stop(this_worker.thread) ? 1 : 0;
}

std::optional<LaunchFault> run_launches(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                                        Team team, std::span<double> seconds) {
  const bool serial =
      team.threads == 1 || std::ranges::all_of(launches, [](const Launch& launch) { return launch.tasks <= 1; });
  Region region(launches, sizes, scratch, serial ? 1 : team.threads, seconds);
  if (serial) {
    region.work(0);
  } else {
    team.launcher(team.threads, [&](int thread) { region.work(thread); });
  }
  return region.outcome();
}

}  // namespace fusee
