// Hooks and errors may hold Python's objects, so none is called or destroyed while the lock is held.

#include "generate/engine.h"

#include <algorithm>

#include "core/error.h"
#include "core/interrupts.h"

namespace fusee::generate {
namespace {

template <class Function>
class AtExit {
 public:
  explicit AtExit(Function function) : function_(std::move(function)) {}
  AtExit(const AtExit&) = delete;
  ~AtExit() { function_(); }

 private:
  Function function_;
};

}  // namespace

Engine::Engine(std::unique_ptr<Model> model, ModelTraits traits, const EngineLimits& limits)
    : model_(std::move(model)), scheduler_(*model_, std::move(traits), limits) {}

std::shared_ptr<Engine::Request> Engine::submit(Job job) {
  check_prompts(job, traits());
  auto request = std::make_shared<Request>();
  request->waiting_ = std::move(job);
  const Lock lock(mutex_);
  requests_.push_back(request);
  return request;
}

void Engine::cancel(Request& request) {
  const Lock lock(mutex_);
  request.is_cancelled_ = true;
}

void Engine::abandon(Request& request) {
  Lock lock(mutex_);
  request.is_cancelled_ = true;
  // The next turn ends it before it makes a step.
  if (const uint64_t turn = turns_; driver_ != std::this_thread::get_id())
    changed_.wait(lock, [&] { return request.has_ended_ || !driver_ || turns_ != turn; });
}

std::optional<int64_t> Engine::token(const Request& request, size_t index) {
  const Lock lock = wait_until([&] { return request.has_ended_ || index < request.reply_.size(); });
  if (index < request.reply_.size()) return request.reply_[index];
  if (request.error_) std::rethrow_exception(request.error_);
  return std::nullopt;
}

std::vector<SearchResult> Engine::results(const Request& request) {
  const Lock lock = wait_until([&] { return request.has_ended_; });
  if (request.error_) std::rethrow_exception(request.error_);
  return request.results_;
}

void Engine::refresh(FunctionRef<bool(bool)> change) {
  Lock lock(mutex_);
  {
    ++urgent_;
    const AtExit done([&] {
      --urgent_;
      changed_.notify_all();
    });
    while (driver_) await_change(lock);
  }
  const bool is_busy = !requests_.empty();
  drive(lock, [&] { change(is_busy) ? scheduler_.forget() : scheduler_.unbind(); });
}

int64_t Engine::pages_in_use() {
  int64_t pages = 0;
  refresh([&](bool) {
    pages = scheduler_.pages_in_use();
    return false;
  });
  return pages;
}

Engine::Lock Engine::wait_until(FunctionRef<bool()> is_done) {
  Lock lock(mutex_);
  while (!is_done()) driver_ || urgent_ > 0 ? await_change(lock) : drive(lock, [&] { take_turn(); });
  return lock;
}

void Engine::drive(Lock& lock, FunctionRef<void()> work) {
  driver_ = std::this_thread::get_id();
  lock.unlock();
  const AtExit done([&] {
    lock.lock();
    driver_.reset();
    ++turns_;
    changed_.notify_all();
  });
  work();
}

void Engine::await_change(Lock& lock) {
  require(driver_ != std::this_thread::get_id(), "fusee: a request's own callback cannot wait for its engine.");
  if (changed_.wait_for(lock, InterruptPoller::interval) == std::cv_status::no_timeout) return;
  lock.unlock();
  const AtExit done([&] { lock.lock(); });
  poll_interrupts();
}

void Engine::take_turn() {
  poll_interrupts();
  std::vector<std::pair<std::shared_ptr<Request>, bool>> requests;
  {
    const Lock lock(mutex_);
    for (const auto& request : requests_) requests.emplace_back(request, request->is_cancelled_);
  }
  bool has_cancelled = false;
  for (const auto& [request, is_cancelled] : requests) {
    if (request->waiting_) request->running_ = &scheduler_.add(*std::exchange(request->waiting_, std::nullopt));
    if (is_cancelled && !request->running_->has_ended) request->running_->end();
    has_cancelled |= is_cancelled;
  }
  // Whoever waits for a cancelled request need not wait for a step.
  if (!has_cancelled) scheduler_.take_turn();
  for (const auto& [request, is_cancelled] : requests) publish(*request);
}

void Engine::publish(Request& request) {
  const RunningJob& job = *request.running_;
  const Search& search = *job.search;
  if (!job.has_ended && job.rows.size() > 1) return;
  std::vector<SearchResult> results = job.has_ended ? search.results() : std::vector<SearchResult>();
  const auto reply =
      job.has_ended ? results[0].added() : std::span(search.sequences()[0]).subspan(search.prompt_length);
  {
    const Lock lock(mutex_);
    const auto added = reply.subspan(request.reply_.size());
    request.reply_.insert(request.reply_.end(), added.begin(), added.end());
    if (!job.has_ended) return;
    request.has_ended_ = true;
    request.results_ = std::move(results);
    request.error_ = job.error;
    std::erase_if(requests_, [&](const auto& each) { return each.get() == &request; });
  }
  scheduler_.remove(job);
}

}  // namespace fusee::generate
