#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "generate/scheduler.h"

namespace fusee::generate {

/// Serves requests from any number of threads. It has no thread of its own: one of those that wait makes the steps, for
/// all requests, and so also calls their hooks.
class Engine {
 public:
  /// The engine's lock guards it.
  class Request {
    friend Engine;

    /// Until the scheduler has room for it, and its place in the queue.
    std::optional<Job> waiting_;
    std::list<std::shared_ptr<Request>>::iterator place_;
    RunningJob* running_ = nullptr;
    bool is_cancelled_ = false;
    bool has_ended_ = false;
    /// The new tokens of the first result, as far as they are certain.
    SearchResult reply_;
    std::vector<SearchResult> results_;
    std::exception_ptr error_;
  };

  Engine(std::unique_ptr<Model> model, ModelTraits traits, const EngineLimits& limits);

  const ModelTraits& traits() const { return scheduler_.traits; }

  /// Throws if the model cannot read the prompts.
  std::shared_ptr<Request> submit(Job job);
  /// It ends at once, or after the turn that is being made, with the tokens that it has by then.
  void cancel(Request& request);
  /// Cancels it, and waits until none of its hooks can be called any more.
  void abandon(Request& request);

  /// Waits for the new token with this index. Empty if the reply has ended before it. Throws the request's error.
  std::optional<int64_t> token(const Request& request, size_t index);
  /// Waits for the request's end.
  std::vector<SearchResult> results(const Request& request);

  /// For a caller that serves many requests from one thread: waits for one turn, if there are any.
  void advance();
  /// Without waiting: the first result from its new token with this index on, and whether it has ended. Throws the
  /// request's error.
  std::pair<SearchResult, bool> progress(const Request& request, size_t index);

  /// Runs `change` between two turns, and has later steps look up the model's weights again. If it returns true, they
  /// have changed, and all keys and values are dropped. It is told whether any request is under way.
  void refresh(FunctionRef<bool(bool is_busy)> change);
  int64_t pages_in_use();

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// Makes turns, or lets another thread make them, until `is_done`. Returns with the lock held.
  Lock wait_until(FunctionRef<bool()> is_done);
  /// Has the scheduler to itself while `work` runs, without the lock.
  void drive(Lock& lock, FunctionRef<void()> work);
  void await_change(Lock& lock);
  void take_turn();
  void admit();
  /// Returns whether there were any.
  bool end_cancelled();
  std::vector<std::shared_ptr<Request>> running();
  void publish(Request& request);

  const std::unique_ptr<Model> model_;
  Scheduler scheduler_;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// The thread that has the scheduler, and how many others want it for something other than a turn.
  std::optional<std::thread::id> driver_;
  int urgent_ = 0;
  uint64_t turns_ = 0;
  /// A forked child lacks the driver's thread.
  pid_t drivers_process_ = 0;
  /// Only the few that the scheduler has cost anything in a turn.
  std::list<std::shared_ptr<Request>> queue_;
  std::vector<std::shared_ptr<Request>> requests_;
};

}  // namespace fusee::generate
