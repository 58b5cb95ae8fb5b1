// A block is released when it has gone unneeded for more calls, or for more time, than its pool's patience. That begins
// as no call and one second. Whenever a released block turns out to be needed again, the patience grows to several
// times the gap, so calls that alternate between sizes, or that come at intervals, soon keep their memory.
//
// One thread of the process looks after the pools that get no further call. It runs only while a pool has blocks.

#include "runtime/block_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "core/fork_safety.h"

namespace fusee {
namespace {

using Clock = std::chrono::steady_clock;

/// One huge page.
constexpr size_t largest_unpooled = size_t{2} << 20;
constexpr Clock::duration first_patience = std::chrono::seconds(1);
constexpr Clock::duration longest_patience = std::chrono::seconds(60);
constexpr int patience_per_gap = 4;
constexpr std::chrono::milliseconds between_sweeps{250};

/// A moment in a pool's life, or the distance between two.
struct Age {
  int64_t calls = 0;
  Clock::duration time{};

  Age operator-(const Age& earlier) const { return {calls - earlier.calls, time - earlier.time}; }
};

/// A smaller request may borrow a block too, but does not keep it from being released.
bool needs(size_t bytes, size_t block_bytes) { return 2 * bytes >= block_bytes; }

/// Guards all pools, and the sweeper's variables.
std::mutex mutex;
bool sweeper_runs = false;
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, [] { sweeper_runs = false; });

}  // namespace

struct BlockPool::Block {
  Pages pages;
  Age last_needed;
};

class BlockPool::State : public std::enable_shared_from_this<State> {
 public:
  bool has_idle_blocks() const { return has_idle_.load(std::memory_order_relaxed); }

  void count_small_call() {
    ++calls_;
    if (!has_idle_blocks()) return;
    std::vector<Block> released;
    const ForkSafeLock lock(mutex);
    release_unneeded(released);
  }

  /// The smallest idle block that is large enough, and of those the one used last, or else a new one.
  Block take(size_t bytes) {
    ++calls_;
    Block block;
    {
      // Unmapping takes long, so these outlive the lock.
      std::vector<Block> released;
      const ForkSafeLock lock(mutex);
      auto best = idle_.end();
      for (auto each = idle_.begin(); each != idle_.end(); ++each)
        if (each->pages.size() >= bytes && (best == idle_.end() || each->pages.size() <= best->pages.size()))
          best = each;
      if (best != idle_.end()) {
        block = std::move(*best);
        idle_.erase(best);
      } else {
        learn_from_miss(bytes);
        // The new block takes the place of one that is too small.
        if (!idle_.empty()) {
          released.push_back(std::move(idle_.back()));
          idle_.pop_back();
        }
      }
      release_unneeded(released);
    }
    if (block.pages.size() == 0) block.pages = Pages(bytes);
    return block;
  }

  void give_back(Block block, size_t bytes_used) {
    std::vector<Block> released;
    const ForkSafeLock lock(mutex);
    if (needs(bytes_used, block.pages.size())) block.last_needed = now();
    idle_.push_back(std::move(block));
    release_unneeded(released);
    if (has_idle_blocks()) watch();
  }

 private:
  Age now() const { return {calls_, Clock::now().time_since_epoch()}; }

  bool is_unneeded(const Block& block) const {
    const Age age = now() - block.last_needed;
    return age.calls > patience_.calls || age.time > patience_.time;
  }

  void release_unneeded(std::vector<Block>& released) {
    for (auto block = idle_.begin(); block != idle_.end();) {
      if (!is_unneeded(*block)) {
        ++block;
        continue;
      }
      last_released_ = {block->pages.size(), block->last_needed};
      released.push_back(std::move(*block));
      block = idle_.erase(block);
    }
    has_idle_ = !idle_.empty();
  }

  void learn_from_miss(size_t bytes) {
    if (!last_released_ || !needs(bytes, last_released_->first)) return;
    const Age gap = now() - std::exchange(last_released_, std::nullopt)->second;
    if (gap.time > longest_patience) return;
    patience_ = {std::max(patience_.calls, patience_per_gap * gap.calls),
                 std::clamp(patience_per_gap * gap.time, patience_.time, longest_patience)};
  }

  /// Never destroyed, since the sweeper may outlive `main`.
  static std::vector<std::weak_ptr<State>>& watched() {
    static auto* const pools = new std::vector<std::weak_ptr<State>>;
    return *pools;
  }

  void watch() {
    if (!std::exchange(is_watched_, true)) watched().push_back(weak_from_this());
    if (sweeper_runs) return;
    // The thread inherits this mask, so that it never takes a signal that the program's own threads wait for.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      std::thread([] {
        do {
          std::this_thread::sleep_for(between_sweeps);
        } while (sweep());
      }).detach();
      sweeper_runs = true;
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): later calls still release memory.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  /// Returns whether any pool still has idle blocks.
  static bool sweep() {
    std::vector<Block> released;
    const ForkSafeLock lock(mutex);
    std::erase_if(watched(), [&](const std::weak_ptr<State>& weak) {
      const std::shared_ptr<State> pool = weak.lock();
      if (!pool) return true;
      pool->release_unneeded(released);
      pool->is_watched_ = pool->has_idle_blocks();
      return !pool->is_watched_;
    });
    return sweeper_runs = !watched().empty();
  }

  std::atomic<int64_t> calls_ = 0;
  std::atomic<bool> has_idle_ = false;
  /// The one used last comes last.
  std::vector<Block> idle_;
  Age patience_{0, first_patience};
  /// Its size, and when it was last needed.
  std::optional<std::pair<size_t, Age>> last_released_;
  bool is_watched_ = false;
};

BlockPool::BlockPool() : state_(std::make_shared<State>()) {}

BlockPool::Lease BlockPool::lease(size_t bytes, Pages& own) {
  Lease lease;
  lease.size_ = bytes;
  if (bytes <= largest_unpooled) {
    state_->count_small_call();
    if (own.size() < bytes) own = Pages(bytes);
    lease.data_ = own.data();
    return lease;
  }
  Block block = state_->take(bytes);
  lease.data_ = block.pages.data();
  lease.give_back_.reset(lease.data_, [state = state_, block = std::move(block), bytes](void*) mutable {
    state->give_back(std::move(block), bytes);
  });
  return lease;
}

}  // namespace fusee
