// Each thread owns a contiguous share of a launch's tasks, since neighbours use the same data. It takes them from the
// front; a thread that has run out takes from the back of another's share. The barrier between launches counts finished
// tasks, not threads, so a thread that the system has not scheduled holds up nobody.

#include "runtime/cpu/scheduler.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <memory_resource>
#include <utility>

#include "core/interrupts.h"
#include "core/log.h"
#include "runtime/cpu/progress.h"

namespace fusee {
namespace {

constexpr int64_t nothing_prepared = -1;
constexpr int threads_for_tiny_work = 4;

/// How many of a share's tasks are taken: from the front in the low half, and from the back in the high half.
using Taken = std::atomic<uint64_t>;

/// A thread's counts for several launches. Processors fetch cache lines in pairs.
struct alignas(128) Shares {
  static constexpr size_t launches = 16;
  std::array<Taken, launches> taken{};
};

void forget_key(std::byte* scratch) { std::memcpy(scratch, &nothing_prepared, sizeof nothing_prepared); }

class Region;

struct Worker {
  Region* region = nullptr;
  int thread = 0;
};

thread_local Worker this_worker;

class Region {
 public:
  Region(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch, int threads,
         std::span<double> seconds, std::pmr::memory_resource* memory)
      : launches_(launches),
        sizes_(sizes),
        scratch_(scratch),
        threads_(threads),
        seconds_(seconds),
        shares_((launches.size() + Shares::launches - 1) / Shares::launches * threads, memory),
        faults_(launches.size(), memory) {}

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
      forget_key(scratch);
      tasks_so_far += launches_[position].tasks;
      drain(position, thread, thread, scratch);
      // A task that is about to be done by its owner would take a thief longer, for lack of its data.
      if (!finished_.reaches_soon(tasks_so_far))
        for (int i = 1; i < threads_ && !finished_.has_reached(tasks_so_far); ++i)
          drain(position, thread, (thread + i) % threads_, scratch);
      // Nobody waits for the tasks that this leaves: a thread waits only if it has seen every task taken.
      if (is_stopped_) return;
      thread == 0 ? finished_.wait_for(tasks_so_far, [&] { should_stop(0); }) : finished_.wait_for(tasks_so_far);
      if (watch) seconds_[position] = watch->lap();
      if (faults_[position] != 0) return;
    }
  }

  void drain(size_t position, int thread, int owner, std::byte* scratch) {
    const bool from_front = thread == owner;
    const Launch& launch = launches_[position];
    const int64_t begin = (launch.tasks * owner + threads_ - 1) / threads_;
    const int64_t end = (launch.tasks * (owner + 1) + threads_ - 1) / threads_;
    const auto front_of = [](uint64_t taken) { return static_cast<int64_t>(taken & 0xffffffff); };
    const auto back_of = [](uint64_t taken) { return static_cast<int64_t>(taken >> 32); };
    const auto left = [&](uint64_t taken) { return end - begin - front_of(taken) - back_of(taken); };
    Taken& taken = shares_[position / Shares::launches * threads_ + owner].taken[position % Shares::launches];
    // Many thieves can read a line at once, but would have to take turns to write it.
    if (begin == end || (!from_front && left(taken.load(std::memory_order_relaxed)) <= 0)) return;
    int64_t finished = 0;
    while (!should_stop(thread)) {
      const uint64_t before = taken.fetch_add(from_front ? 1 : uint64_t{1} << 32, std::memory_order_relaxed);
      if (left(before) <= 0) break;
      const int64_t task = from_front ? begin + front_of(before) : end - 1 - back_of(before);
      launch.function(launch.buffers, sizes_, task, scratch, &faults_[position]);
      ++finished;
      if (left(before) == 1) break;
    }
    if (finished > 0) finished_.advance(finished);
  }

  std::span<const Launch> launches_;
  const int64_t* sizes_;
  Scratch scratch_;
  int threads_;
  std::span<double> seconds_;
  std::pmr::vector<Shares> shares_;
  std::pmr::vector<int32_t> faults_;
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
                                        Team team, std::span<double> seconds, TeamChoice* choice, int64_t runs) {
  const bool can_share =
      team.threads > 1 && std::ranges::any_of(launches, [](const Launch& launch) { return launch.tasks > 1; });
  std::optional<Stopwatch> watch;
  if (can_share && choice != nullptr && !team.always_wakes) watch.emplace();
  const bool wakes = watch ? choice->wakes_team() : can_share;
  if (watch && choice->is_tiny()) team = {launch_on_few_threads, std::min(team.threads, threads_for_tiny_work)};

  std::array<std::byte, 4096> room;
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  Region region(launches, sizes, scratch, wakes ? team.threads : 1, seconds, &memory);
  if (wakes) {
    team.launcher(team.threads, [&](int thread) { region.work(thread); });
  } else {
    region.work(0);
  }
  const std::optional<LaunchFault> fault = region.outcome();
  if (watch && !fault) choice->record(watch->lap(), runs);
  return fault;
}

std::optional<LaunchFault> profile_launches(std::span<const Launch> launches, const int64_t* sizes, Scratch scratch,
                                            TaskProfile& profile) {
  for (size_t position = 0; position < launches.size(); ++position) {
    const Launch& launch = launches[position];
    std::vector<TaskTime>& times = profile.launches.emplace_back(launch.tasks);
    int32_t fault = 0;
    Stopwatch watch;
    for (int64_t task = 0; task < launch.tasks; ++task) {
      if (task == 0 || profile.forgets_keys) forget_key(scratch.data);
      launch.function(launch.buffers, sizes, task, scratch.data, &fault);
      times[task].seconds = watch.lap();
      std::memcpy(&times[task].key, scratch.data, sizeof(int64_t));
    }
    if (fault != 0) return LaunchFault{position, fault - 1};
    poll_interrupts();
  }
  return std::nullopt;
}

}  // namespace fusee
