#include "tune/trials.h"

#include <poll.h>
#include <unistd.h>

#include <map>
#include <set>

#include "core/counters.h"
#include "core/fork_safety.h"
#include "core/log.h"
#include "tune/messages.h"
#include "tune/process.h"

namespace fusee::tune {
namespace {

constexpr std::chrono::milliseconds between_heeds{50};
/// For what has no default to be compared with: starting a driver, and the default itself.
constexpr double longest_wait = 120;
constexpr double slowest_ratio = 10;

std::timed_mutex& mutex_of(const WorkerSettings& settings) {
  static std::mutex guard;
  const ForkSafeLock lock(guard);
  // By process too: a forked child must not wait for a search that only its parent goes on with.
  static std::map<std::tuple<pid_t, DeviceKind, int>, std::timed_mutex> mutexes;
  return mutexes[{getpid(), settings.kind, settings.index}];
}

}  // namespace

class Trials::Worker {
 public:
  explicit Worker(WorkerSettings settings) : settings_(std::move(settings)) {}

  void begin_site() {
    requests_.clear();
    loaded_.clear();
    call_seconds_ = 0;
  }

  std::optional<size_t> enter(const Request& request) {
    counter("tuning_trials") += 1;
    requests_.push_back(message_of(request));
    const size_t number = requests_.size() - 1;
    return load(number) ? std::optional(number) : std::nullopt;
  }

  std::optional<double> time(size_t number, int64_t calls) {
    if (!load(number)) return std::nullopt;
    const auto count = static_cast<double>(calls);
    const double expected = call_seconds_ > 0 ? call_seconds_ * count : load_seconds_;
    const std::optional<Message> reply = ask({{"number", number}, {"calls", calls}}, limit_for(number, expected));
    if (!reply) return drop(number);
    if (number == 0) call_seconds_ = waited_ / count;
    return reply->value("seconds", 0.0);
  }

 private:
  double limit_for(size_t number, double expected) const {
    return number == 0 ? longest_wait : settings_.patience + slowest_ratio * expected;
  }

  std::nullopt_t drop(size_t number) {
    log_line(fmt::format("tuning: candidate {} is dropped: {}", number, failure_));
    counter("tuning_failures") += 1;
    requests_[number] = nullptr;
    return std::nullopt;
  }

  void start() {
    constexpr auto message = "fusee: nothing can be tuned, since no worker starts: {}.";
    try {
      if (!process_) process_.emplace(settings_.command);
    } catch (const Error& error) {
      fail<NoWorker>(message, error.what());
    }
    const Message device{
        {"kind", static_cast<int>(settings_.kind)}, {"index", settings_.index}, {"threads", settings_.threads}};
    if (!ask(device, longest_wait)) fail<NoWorker>(message, failure_);
  }

  /// A new worker gets the default first, and the others when they are needed.
  bool load(size_t number) {
    if (loaded_.contains(number)) return true;
    if (requests_[number].is_null() || (number != 0 && !load(0))) return false;
    if (number == 0) start();
    if (!ask({{"number", number}, {"request", requests_[number]}}, limit_for(number, load_seconds_))) {
      drop(number);
      return false;
    }
    if (number == 0) load_seconds_ = waited_;
    loaded_.insert(number);
    return true;
  }

  /// After any failure the process goes, since its memory or its device's state may be damaged.
  std::optional<Message> ask(const Message& question, double limit) {
    if (!process_) return std::nullopt;
    Stopwatch watch;
    const int socket = process_->socket();
    // Counted by the waits that ran out, so that the time for which the user suspends the process is not.
    double idle = 0;
    const auto wait = [&](short events) {
      settings_.heed();
      pollfd ready{socket, events, 0};
      if (poll(&ready, 1, between_heeds.count()) == 0) idle += std::chrono::duration<double>(between_heeds).count();
      return idle < limit;
    };
    std::optional<Message> reply;
    if (send_message(socket, question, wait)) reply = receive_message(socket, wait);
    waited_ = watch.lap();
    if (reply && !reply->contains("error")) return reply;
    failure_ = reply ? reply->value("error", "") : idle < limit ? "the worker ended" : "the worker hung";
    process_.reset();
    loaded_.clear();
    return std::nullopt;
  }

  const WorkerSettings settings_;
  std::optional<Process> process_;
  /// Null for one that has failed.
  std::vector<Message> requests_;
  std::set<size_t> loaded_;
  /// How long the default takes, as seen from here.
  double load_seconds_ = 0;
  double call_seconds_ = 0;
  double waited_ = 0;
  std::string failure_;
};

Trials::Trials(WorkerSettings settings) : lease_(mutex_of(settings), std::defer_lock) {
  while (!lease_.try_lock_for(between_heeds)) settings.heed();
  worker_ = std::make_unique<Worker>(std::move(settings));
}

Trials::~Trials() = default;

void Trials::begin_site() { worker_->begin_site(); }
std::optional<size_t> Trials::enter(const Request& request) { return worker_->enter(request); }
std::optional<double> Trials::time(size_t number, int64_t calls) { return worker_->time(number, calls); }

}  // namespace fusee::tune
