#include "core/parallel_jobs.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "core/fork_safety.h"
#include "core/handle.h"
#include "core/interrupts.h"

namespace fusee {

void run_jobs(size_t count, size_t threads, FunctionRef<void(size_t)> job) {
  std::atomic<size_t> taken = 0;
  const auto work = [&](bool is_caller) {
    const Handle start_no_more([&] { taken = count; });
    for (size_t number = taken++; number < count; number = taken++) {
      if (is_caller) poll_interrupts();
      const DelayFork delay;
      job(number);
    }
  };
  std::vector<std::future<void>> workers;
  for (size_t i = 1; i < std::min(count, threads); ++i) workers.push_back(std::async(std::launch::async, work, false));
  work(true);
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace fusee
