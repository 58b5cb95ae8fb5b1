#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "core/error.h"
#include "tune/request.h"

namespace fusee::tune {

struct WorkerSettings {
  /// Starts a process that calls `serve`.
  std::vector<std::string> command;
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;
  int threads = 1;
  /// A candidate counts as hung when it takes so many seconds more than ten times the default's time.
  double patience = 5;
  /// Called often while waiting. It may throw, as on Ctrl-C.
  std::function<void()> heed = [] {};
};

/// No candidate can be tried, since the worker does not start.
struct NoWorker : Error {
  using Error::Error;
};

/// Tries candidates in a worker process, which is replaced whenever one of them fails in any way. A device has one
/// worker at a time, so another thread that wants it waits.
class Trials {
 public:
  explicit Trials(WorkerSettings settings);
  Trials(const Trials&) = delete;
  ~Trials();

  /// Forgets all candidates. The next to enter is the default, whose results the others must give.
  void begin_site();
  /// The candidate's number, or nothing if it crashed, hung, did not compile or gave a wrong result.
  std::optional<size_t> enter(const Request& request);
  std::optional<double> time(size_t number, int64_t calls);

 private:
  class Worker;

  std::unique_lock<std::timed_mutex> lease_;
  std::unique_ptr<Worker> worker_;
};

}  // namespace fusee::tune
