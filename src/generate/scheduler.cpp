#include "generate/scheduler.h"

#include <algorithm>
#include <ranges>

#include "core/counters.h"
#include "core/error.h"

namespace fusee::generate {
namespace {

/// Beyond this, a step is bound by arithmetic, and a wrong guess costs as much as a token.
constexpr size_t most_rows_to_guess = 4;
/// These bound a step's logits, and how long other jobs wait while one is read again.
constexpr size_t most_rows_per_step = 128;
constexpr size_t most_tokens_to_repeat = 32;

bool is_state(const PoolTraits& pool) { return pool.kind == PoolTraits::Kind::state; }

}  // namespace

Scheduler::Scheduler(Model& model, ModelTraits given, const EngineLimits& limits)
    : traits(std::move(given)),
      limits_(limits),
      has_state_(std::ranges::any_of(traits.pools, is_state)),
      cache_(traits, limits.cache_bytes, limits.most_kept),
      stepper_(model, traits, cache_) {}

bool Scheduler::has_room() const {
  size_t rows = 0;
  for (const Entry& entry : entries_) rows += entry.job.rows.size();
  return rows < limits_.most_rows;
}

RunningJob& Scheduler::add(Job job) { return entries_.emplace_back(std::move(job), traits, cache_).job; }

void Scheduler::remove(const RunningJob& job) {
  std::erase_if(entries_, [&](const Entry& entry) { return &entry.job == &job; });
  for (Entry& entry : entries_) entry.is_starved = false;
}

void Scheduler::forget() {
  for (Entry& entry : entries_) entry.job.release_pages();
  while (cache_.evict()) {
  }
  unbind();
}

std::vector<RunningJob*> Scheduler::admitted() {
  std::vector<RunningJob*> jobs;
  for (Entry& entry : entries_) {
    if (entry.is_starved && !jobs.empty()) break;
    if (entry.job.has_ended) continue;
    entry.is_starved = false;
    jobs.push_back(&entry.job);
  }
  return jobs;
}

void Scheduler::guarded(RunningJob& job, FunctionRef<void()> work) {
  if (job.has_ended ||
      std::ranges::any_of(entries_, [&](const Entry& each) { return &each.job == &job && each.is_starved; }))
    return;
  try {
    work();
  } catch (const std::exception&) {
    job.end(std::current_exception());
  }
}

/// Repeats `take` until it finds its slots. False if the job has to wait for older ones.
bool Scheduler::with_room(RunningJob& job, FunctionRef<bool(bool)> take) {
  static std::atomic<double>& preemptions = counter("generation.preemptions");
  while (!take(false)) {
    if (cache_.evict()) continue;
    const auto is_candidate = [&](const Entry& entry) { return &entry.job == &job || entry.job.holds_pages(); };
    Entry& youngest = *std::ranges::find_if(std::views::reverse(entries_), is_candidate);
    if (&youngest.job == &job && std::ranges::count_if(entries_, is_candidate) == 1) {
      require<BadInput>(limits_.may_exceed_cache && take(true),
                        "fusee: this request alone needs more than the cache's {} bytes.", limits_.cache_bytes);
      return true;
    }
    preemptions += youngest.job.holds_pages() ? 1 : 0;
    youngest.job.release_pages();
    youngest.is_starved = true;
    if (&youngest.job == &job) return false;
  }
  return true;
}

bool Scheduler::append(RunningJob& job, size_t row, int64_t token, bool ends_step) {
  return with_room(job, [&](bool may_exceed) {
    CachedSequence& cached = job.rows[row].cached;
    return cache_.append(cached, token, job.is_shown(row, cached.size()), ends_step, may_exceed);
  });
}

void Scheduler::find_prefix(RunningJob& job, size_t row) {
  static std::atomic<double>& reused_tokens = counter("generation.reused_tokens");
  // The last token is read for its logits.
  const auto tokens = job.tokens_of(row).first(std::min(job.tokens_of(row).size() - 1, job.prefill_end(row)));
  CachedSequence best = cache_.find(tokens);
  for (const Entry& entry : entries_)
    for (size_t other = 0; other < std::min(entry.job.rows.size(), limits_.most_rows); ++other) {
      const RunningJob::Row& known = entry.job.rows[other];
      const size_t length = cache_.reusable(known.cached, known.read, tokens);
      if (length > best.size() && entry.job.can_share(other)) best = KvCache::prefix_of(known.cached, length);
    }
  reused_tokens += static_cast<double>(best.size());
  job.rows[row].read = best.size();
  job.rows[row].cached = std::move(best);
}

/// Finds what need not be read, and runs the encoder. False if the job has to wait.
bool Scheduler::start_row(RunningJob& job, size_t row) {
  if (job.rows[row].read == 0 && job.can_share(row)) find_prefix(job, row);
  const std::optional<Source>& source = job.prompt_of(row).source;
  if (!source || job.rows[row].source) return true;
  Slots slots = cache_.empty_source();
  for (const bool counts : source->mask) {
    if (!counts) slots.append_blank();
    if (counts && !with_room(job, [&](bool may_exceed) { return slots.append(may_exceed); })) return false;
  }
  stepper_.encode(*source, slots);
  job.rows[row].source = std::move(slots);
  return true;
}

/// Reads a chunk of the first row that has one left. Each row has its own steps, so none is padded.
bool Scheduler::prefill(RunningJob& job) {
  for (size_t row = 0; row < job.rows.size(); ++row) {
    if (!job.needs_step(row)) continue;
    if (!start_row(job, row)) return false;
    const size_t first = job.rows[row].read;
    const bool is_embedded = first < job.embedded_end(row);
    const size_t end =
        std::min<size_t>(is_embedded ? job.embedded_end(row) : job.prefill_end(row), first + traits.chunk);
    // A single token joins the other rows' step.
    if (end <= first + 1 && !is_embedded) continue;
    for (size_t index = first; index < end; ++index)
      if (!append(job, row, job.tokens_of(row)[index], index + 1 == end)) return false;
    const StepRow chunk{&job, row, first, end - first};
    stepper_.run({&chunk, 1});
    cache_.slide(job.rows[row].cached);
    return true;
  }
  return false;
}

/// A guess is a row of its own, which attends to the rows before it. So it gets the very bits that it would get later.
void Scheduler::add_decoding_rows(RunningJob& job, bool may_guess, std::vector<StepRow>& rows) {
  std::vector<StepRow> own;
  for (size_t row = 0; row < job.rows.size(); ++row) {
    const RunningJob::Row& state = job.rows[row];
    const bool has_chunk_left =
        (traits.chunk > 1 && state.read + 1 < job.prefill_end(row)) || state.read < job.embedded_end(row);
    if (!job.needs_step(row) || has_chunk_left || (job.prompt_of(row).source && !state.source)) continue;
    const std::span<const int64_t> tokens = job.tokens_of(row);
    const size_t end = std::min(tokens.size(), state.read + (has_state_ ? 1 : most_tokens_to_repeat));
    for (size_t index = state.read; index < end; ++index) {
      if (!append(job, row, tokens[index], true)) return;
      own.push_back({&job, row, index});
    }
    if (!may_guess || job.rows.size() > 1 || own.size() > 1 || end < tokens.size()) continue;
    for (const int64_t token : job.guess()) {
      if (!cache_.append(job.rows[row].cached, token, true, true, false)) break;
      own.push_back({&job, row, own.back().end()});
    }
  }
  rows.insert(rows.end(), own.begin(), own.end());
}

void Scheduler::run_shared(std::span<const StepRow> rows) {
  try {
    stepper_.run(rows);
  } catch (const std::exception&) {
    if (RunningJob& job = *rows.front().job; &job == rows.back().job) {
      // Nobody asked for guesses, so they must not be what a job fails at. Its row is read again in the next turn.
      const bool has_guesses = rows.back().end() > job.tokens_of(rows.back().row).size();
      return has_guesses ? job.stop_guessing() : job.end(std::current_exception());
    }
    // Only the job that is to blame may fail.
    for (auto first = rows.begin(); first != rows.end();) {
      const auto end = std::find_if(first, rows.end(), [&](const StepRow& row) { return row.job != first->job; });
      run_shared({first, end});
      first = end;
    }
  }
}

void Scheduler::decode(std::vector<StepRow> rows) {
  // Rows share a step if these agree. Both grow along a sequence, so its tokens stay in order.
  const auto kind_of = [&](const StepRow& row) {
    return std::pair(traits.ignores_padding ? 0 : row.first, row.job->reach_at(row.row, row.first));
  };
  std::ranges::stable_sort(rows, {}, kind_of);
  while (!rows.empty()) {
    size_t count = 1;
    while (count < std::min(rows.size(), most_rows_per_step) && kind_of(rows[count]) == kind_of(rows[0])) ++count;
    run_shared(std::span(rows).first(count));
    rows.erase(rows.begin(), rows.begin() + static_cast<ptrdiff_t>(count));
    std::erase_if(rows, [](const StepRow& row) { return row.job->has_ended; });
  }
}

void Scheduler::take_turn() {
  const std::vector<RunningJob*> jobs = admitted();
  size_t running_rows = 0;
  for (RunningJob* job : jobs) {
    running_rows += job->rows.size();
    for (RunningJob::Row& row : job->rows) {
      // An interrupted turn may have left these.
      row.cached.truncate(row.read);
      row.logits.resize(std::min<size_t>(row.logits.size(), 1));
    }
  }
  bool has_read_chunk = false;
  for (RunningJob* job : jobs)
    if (!has_read_chunk) guarded(*job, [&] { has_read_chunk = prefill(*job); });

  const bool may_guess = running_rows <= most_rows_to_guess && traits.ignores_padding && !has_state_;
  std::vector<StepRow> rows;
  for (RunningJob* job : jobs) guarded(*job, [&] { add_decoding_rows(*job, may_guess, rows); });
  decode(std::move(rows));
  for (RunningJob* job : jobs) guarded(*job, [&] { job->advance(); });
}

}  // namespace fusee::generate
