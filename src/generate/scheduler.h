#pragma once

#include "core/function_ref.h"
#include "generate/stepper.h"

namespace fusee::generate {

struct EngineLimits {
  /// For all pools together.
  int64_t cache_bytes = int64_t{1} << 30;
  /// Whether a job gets more if it would not fit even alone. Otherwise it fails.
  bool may_exceed_cache = true;
  /// The most sequences that are kept after their jobs have ended.
  size_t most_kept = 256;
  /// Further jobs wait until fewer rows than this are running.
  size_t most_rows = 64;
};

/// The running batch. Older jobs come first: when pages run out, the youngest give up theirs, wait, and are read again.
class Scheduler {
 public:
  Scheduler(Model& model, ModelTraits traits, const EngineLimits& limits);

  const ModelTraits traits;

  /// Whether one more job would run at once.
  bool has_room() const;
  /// It stays until `remove`.
  RunningJob& add(Job job);
  void remove(const RunningJob& job);

  /// Reads one chunk of a prompt, and then a token of each row that is past its prompt. What fails is the error of the
  /// job that it belongs to. After an interrupt, the next turn starts the step again.
  void take_turn();

  /// Drops all keys and values, as after a change of the weights. Running jobs are read again.
  void forget();
  void unbind() { stepper_.unbind(); }
  int64_t pages_in_use() const { return cache_.pages_in_use(); }

 private:
  struct Entry {
    Entry(Job job, const ModelTraits& traits, KvCache& cache) : job(std::move(job), traits, cache) {}

    RunningJob job;
    /// It has lost its pages, and starts again only when another job has ended.
    bool is_starved = false;
  };

  std::vector<RunningJob*> admitted();
  void guarded(RunningJob& job, FunctionRef<void()> work);
  bool with_room(RunningJob& job, FunctionRef<bool(bool may_exceed)> take);
  bool append(RunningJob& job, size_t row, int64_t token, bool ends_step);

  bool start_row(RunningJob& job, size_t row);
  void find_prefix(RunningJob& job, size_t row);
  bool prefill(RunningJob& job);
  void add_decoding_rows(RunningJob& job, bool may_guess, std::vector<StepRow>& rows);
  void decode(std::vector<StepRow> rows);
  void run_shared(std::span<const StepRow> rows);

  const EngineLimits limits_;
  const bool has_state_;
  KvCache cache_;
  Stepper stepper_;
  /// The oldest first.
  std::list<Entry> entries_;
};

}  // namespace fusee::generate
