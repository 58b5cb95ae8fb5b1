// Hooks and errors may hold Python's objects, so none is called or destroyed while the lock is held.

#include "generate/engine.h"

#include <unistd.h>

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
  request->place_ = queue_.insert(queue_.end(), request);
  return request;
}

void Engine::cancel(Request& request) {
  // It outlives the lock.
  std::optional<Job> dropped;
  Lock lock(mutex_);
  request.is_cancelled_ = true;
  if (request.waiting_) {
    dropped.swap(request.waiting_);
    for (const Prompt& prompt : dropped->prompts)
      request.results_.insert(request.results_.end(), dropped->rules.results_per_prompt,
                              {prompt.tokens, prompt.tokens.size()});
    request.has_ended_ = true;
    queue_.erase(request.place_);
    changed_.notify_all();
  } else if (!request.has_ended_ && !driver_) {
    drive(lock, [&] { end_cancelled(); });
  }
}

void Engine::abandon(Request& request) {
  cancel(request);
  Lock lock(mutex_);
  // The next turn ends it before it makes a step.
  if (const uint64_t turn = turns_; driver_ != std::this_thread::get_id() && drivers_process_ == getpid())
    changed_.wait(lock, [&] { return request.has_ended_ || !driver_ || turns_ != turn; });
}

std::optional<int64_t> Engine::token(const Request& request, size_t index) {
  const Lock lock = wait_until([&] { return request.has_ended_ || index < request.reply_.length; });
  if (index < request.reply_.length) return request.reply_.tokens[index];
  if (request.error_) std::rethrow_exception(request.error_);
  return std::nullopt;
}

std::vector<SearchResult> Engine::results(const Request& request) {
  const Lock lock = wait_until([&] { return request.has_ended_; });
  if (request.error_) std::rethrow_exception(request.error_);
  return request.results_;
}

void Engine::advance() {
  std::optional<uint64_t> first;
  wait_until([&] {
    if (!first) first = turns_;
    return (requests_.empty() && queue_.empty()) || turns_ != first;
  });
}

std::pair<SearchResult, bool> Engine::progress(const Request& request, size_t index) {
  const Lock lock(mutex_);
  if (request.error_) std::rethrow_exception(request.error_);
  SearchResult rest;
  rest.append(request.reply_, index);
  return {std::move(rest), request.has_ended_};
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
  const bool is_busy = !queue_.empty() || !std::ranges::all_of(requests_, &Request::is_cancelled_);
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
  drivers_process_ = getpid();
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
  require(drivers_process_ == getpid() || !driver_,
          "fusee: this process was forked while another thread made a step of this engine. Make a new one here.");
  if (changed_.wait_for(lock, InterruptPoller::interval) == std::cv_status::no_timeout) return;
  lock.unlock();
  const AtExit done([&] { lock.lock(); });
  poll_interrupts();
}

std::vector<std::shared_ptr<Engine::Request>> Engine::running() {
  const Lock lock(mutex_);
  return requests_;
}

bool Engine::end_cancelled() {
  std::vector<std::shared_ptr<Request>> cancelled;
  {
    const Lock lock(mutex_);
    std::ranges::copy_if(requests_, std::back_inserter(cancelled), &Request::is_cancelled_);
  }
  for (const auto& request : cancelled) {
    if (!request->running_->has_ended) request->running_->end();
    publish(*request);
  }
  return !cancelled.empty();
}

void Engine::admit() {
  while (scheduler_.has_room()) {
    std::optional<Job> job;
    Lock lock(mutex_);
    if (queue_.empty()) return;
    const std::shared_ptr<Request> request = requests_.emplace_back(std::move(queue_.front()));
    queue_.pop_front();
    job.swap(request->waiting_);
    lock.unlock();
    request->running_ = &scheduler_.add(std::move(*job));
  }
}

void Engine::take_turn() {
  poll_interrupts();
  // Whoever waits for a cancelled request need not wait for a step.
  if (end_cancelled()) return;
  admit();
  scheduler_.take_turn();
  for (const auto& request : running()) publish(*request);
  end_cancelled();
}

void Engine::publish(Request& request) {
  const RunningJob& job = *request.running_;
  const Search& search = *job.search;
  if (!job.has_ended && search.first_so_far() == nullptr) return;
  std::vector<SearchResult> results = job.has_ended ? search.results() : std::vector<SearchResult>();
  {
    const Lock lock(mutex_);
    request.reply_.append(job.has_ended ? results[0] : *search.first_so_far(), request.reply_.length);
    if (!job.has_ended) return;
    request.has_ended_ = true;
    request.results_ = std::move(results);
    request.error_ = job.error;
    std::erase_if(requests_, [&](const auto& each) { return each.get() == &request; });
  }
  scheduler_.remove(job);
}

}  // namespace fusee::generate
