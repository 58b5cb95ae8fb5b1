#include "runtime/cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <fstream>
#include <memory>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "runtime/cpu/progress.h"

namespace fusee {
namespace {

/// Whether this process was forked, with no exec since, before Fusee was loaded: PF_FORKNOEXEC in proc(5)'s flags
/// field.
bool started_by_fork() {
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & 0x40) != 0;
}

/// How many forks lie between the start of the program and this process.
std::atomic<int> forks = [] {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return started_by_fork() ? 1 : 0;
}();

class Pool {
 public:
  explicit Pool(int threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that did start do all the work.
    }
  }

  ~Pool() {
    is_ending_ = true;
    started_.advance(1);
  }

  /// Waits only for the threads that have joined in. One that sleeps, or has no core, finds the round closed.
  void run(FunctionRef<void(int)> work) {
    work_ = &work;
    gate_.store(++round_ << round_shift, std::memory_order_release);
    started_.advance(1);
    work(0);
    finished_.wait_for(expected_ += gate_.fetch_add(closed) % closed);
  }

 private:
  /// The gate holds the round, whether that is closed, and how many threads have come.
  static constexpr int round_shift = 17;
  static constexpr int64_t closed = 1 << (round_shift - 1);

  void serve(int thread) {
    for (int64_t round = 0;;) {
      started_.wait_for(round + 1);
      if (is_ending_) return;
      const int64_t gate = gate_++;
      round = gate >> round_shift;
      if ((gate & closed) != 0) continue;
      (*work_)(thread);
      finished_.advance(1);
    }
  }

  Progress started_;
  Progress finished_;
  std::atomic<int64_t> gate_ = 0;
  const FunctionRef<void(int)>* work_ = nullptr;
  std::atomic<bool> is_ending_ = false;
  int64_t round_ = 0;
  int64_t expected_ = 0;
  std::vector<std::jthread> workers_;
};

struct CallersPool {
  std::unique_ptr<Pool> pool;
  int threads = 0;
  int forks_when_made = 0;
  bool is_busy = false;

  /// A pool that came through a fork has no threads to join, so it is abandoned.
  void drop() {
    if (forks_when_made != forks) std::ignore = pool.release();
    pool.reset();
  }

  ~CallersPool() { drop(); }
};

void launch_on(CallersPool& mine, int threads, FunctionRef<void(int)> work) {
  // A signal handler may start a call in the middle of another.
  if (mine.is_busy) return work(0);
  if (mine.threads != threads || mine.forks_when_made != forks) {
    mine.drop();
    mine.pool = std::make_unique<Pool>(threads);
    mine.threads = threads;
    mine.forks_when_made = forks;
  }
  mine.is_busy = true;
  mine.pool->run(work);
  mine.is_busy = false;
}

}  // namespace

void launch_on_own_threads(int threads, FunctionRef<void(int)> work) {
  thread_local CallersPool mine;
  launch_on(mine, threads, work);
}

void launch_on_few_threads(int threads, FunctionRef<void(int)> work) {
  thread_local CallersPool mine;
  launch_on(mine, threads, work);
}

void launch_on_openmp(int threads, FunctionRef<void(int)> work) {
  // Checked first: the parent may have been initialising the variables below.
  if (forks > 0) return launch_on_own_threads(threads, work);
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  static const auto thread_number = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
  if (parallel == nullptr || thread_number == nullptr) return launch_on_own_threads(threads, work);
  parallel([](void* argument) { (*static_cast<FunctionRef<void(int)>*>(argument))(thread_number()); }, &work, threads,
           0);
}

}  // namespace fusee
