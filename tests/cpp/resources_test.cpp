#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <utility>

#include "core/fork_safety.h"
#include "core/interrupts.h"
#include "core/parallel_jobs.h"
#include "runtime/block_pool.h"
#include "runtime/cpu/scheduler.h"

namespace fusee {
namespace {

constexpr size_t megabyte = size_t{1} << 20;

/// Whether a call for so many bytes gets memory that an earlier one has written. Fresh memory is zero.
bool reuses(BlockPool& pool, size_t bytes) {
  Pages own;
  const BlockPool::Lease lease = pool.lease(bytes, own);
  return std::exchange(*lease.data(), std::byte{1}) == std::byte{1};
}

TEST(BlockPool, KeepsABlockForSteadyCalls) {
  BlockPool pool;
  EXPECT_FALSE(reuses(pool, 8 * megabyte));
  for (const size_t bytes : {8 * megabyte, 5 * megabyte, 8 * megabyte}) EXPECT_TRUE(reuses(pool, bytes));
}

TEST(BlockPool, ReleasesABlockOnceAndThenLearnsTheGap) {
  for (const size_t smaller : {size_t{64}, 3 * megabyte}) {
    BlockPool pool;
    const auto round = [&](int smaller_calls) {
      for (int call = 0; call < smaller_calls; ++call) reuses(pool, smaller);
      return reuses(pool, 64 * megabyte);
    };
    round(0);
    EXPECT_FALSE(round(5));
    EXPECT_TRUE(round(5));
    EXPECT_TRUE(round(10));
    EXPECT_FALSE(round(100));
  }
}

TEST(ForkSafeLock, IsFreeInAChild) {
  std::mutex mutex;
  std::atomic<bool> is_held = false;
  const std::jthread holder([&] {
    const ForkSafeLock lock(mutex);
    is_held = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  });
  while (!is_held) std::this_thread::yield();
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const ForkSafeLock lock(mutex);
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

class Interrupts : public testing::Test {
 protected:
  static constexpr int64_t many = 20'000;

  Interrupts() {
    set_interrupt_check([] { throw std::domain_error("interrupted"); });
  }
  ~Interrupts() override { set_interrupt_check(nullptr); }

  static void slow_task(void* const* buffers, const int64_t*, int64_t, void*, int32_t*) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    ++*static_cast<std::atomic<int64_t>*>(buffers[0]);
  }
};

TEST_F(Interrupts, StopALaunchBetweenTasks) {
  for (const int threads : {1, 4}) {
    std::atomic<int64_t> done[2] = {0, 0};
    void* const buffers[] = {&done[0], &done[1]};
    const Launch launches[] = {{slow_task, &buffers[0], many}, {slow_task, &buffers[1], many}};
    std::vector<int64_t> words(threads);
    const Scratch scratch{reinterpret_cast<std::byte*>(words.data()), sizeof(int64_t)};
    EXPECT_THROW(run_launches(launches, nullptr, scratch, {.threads = threads}), std::domain_error);
    EXPECT_LT(done[0], many);
    EXPECT_EQ(done[1], 0);
  }
}

TEST_F(Interrupts, StopACompilersJobs) {
  std::atomic<int64_t> done = 0;
  void* const buffers[] = {&done};
  EXPECT_THROW(run_jobs(many, 3, [&](size_t) { slow_task(buffers, nullptr, 0, nullptr, nullptr); }), std::domain_error);
  EXPECT_LT(done, many);
}

}  // namespace
}  // namespace fusee
