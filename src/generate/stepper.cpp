#include "generate/stepper.h"

#include <algorithm>

#include "core/counters.h"

namespace fusee::generate {
namespace {

/// Tables are padded to a multiple of this, so that most steps have the sizes of the one before.
constexpr int64_t keys_at_once = 64;
/// Each holds its logits. Speculation goes back and forth between as many sizes as it has guesses.
constexpr size_t most_bound_steps = 12;

int64_t written_to(int32_t slot) { return slot == blank_slot ? discarded_slot : slot; }

}  // namespace

const BoundStep& Stepper::bound_for(const StepSizes& sizes) {
  if (const auto found = bound_.find(sizes); found != bound_.end()) return found->second;
  if (bound_.size() == most_bound_steps) unbind();
  return bound_.emplace(sizes, model_.bind(sizes)).first->second;
}

void Stepper::write_row(const StepRow& row, int64_t number, const StepSizes& sizes, int64_t end,
                        const BoundStep& step) const {
  const CachedSequence& cached = row.state().cached;
  const auto tokens = [&](size_t plane) { return step.tokens + (plane * sizes.rows + number) * sizes.length; };
  const auto table = [&](size_t plane) { return step.tables + (plane * sizes.rows + number) * sizes.keys; };
  const int64_t padding = end - static_cast<int64_t>(row.end());
  for (size_t i = 0; i < row.length; ++i) {
    // The padding of a sequence that has ended may lie outside the vocabulary.
    tokens(0)[i] = std::clamp<int64_t>(cached.tokens[row.first + i], 0, traits_.vocabulary - 1);
    tokens(1)[i] = row.job->position_of(row.row, row.first + i);
  }
  for (size_t plane = 0; plane <= cached.slots.size(); ++plane) std::fill_n(table(plane), sizes.keys, blank_slot);
  std::fill_n(table(0) + padding, row.end(), 1);
  for (size_t i = 0; row.job->hides_any(row.row) && i < row.end(); ++i)
    table(0)[padding + i] = row.job->is_shown(row.row, i) ? 1 : 0;

  for (size_t pool = 0; pool < cached.slots.size(); ++pool) {
    const std::span<const int32_t> slots = cached.slots[pool].all().first(row.end());
    std::ranges::transform(slots.last(row.length), tokens(2 + pool), written_to);
    if (traits_.pools[pool].kind == PoolTraits::Kind::keys) {
      std::ranges::copy(slots, table(1 + pool) + padding);
    } else if (row.first > 0) {
      table(1 + pool)[0] = slots[row.first - 1];
    }
  }
  if (const std::optional<Slots>& source = row.state().source) {
    int64_t* const own = step.sources + number * sizes.sources;
    std::fill(std::ranges::copy(source->all(), own).out, own + sizes.sources, blank_slot);
  }
}

void Stepper::run(std::span<const StepRow> rows) {
  static std::atomic<double>& steps = counter("generation.steps");
  static std::atomic<double>& read_tokens = counter("generation.read_tokens");
  if (cache_.grow(model_)) unbind();
  StepSizes sizes{std::ssize(rows), static_cast<int64_t>(rows[0].length)};
  int64_t end = 0;
  for (const StepRow& row : rows) {
    end = std::max(end, static_cast<int64_t>(row.end()));
    if (const std::optional<Slots>& source = row.state().source)
      sizes.sources = std::max<int64_t>(sizes.sources, std::ssize(*source));
  }
  // A size of 1 would need a program of its own.
  if (sizes.sources == 1) sizes.sources = 2;
  sizes.keys = (end + keys_at_once - 1) / keys_at_once * keys_at_once;
  if (traits_.most_keys > 0) sizes.keys = std::max(std::min(sizes.keys, traits_.most_keys), end);
  if (traits_.ends_with_queries) end = sizes.keys;

  const StepRow& lone = rows[0];
  sizes.is_embedded = lone.first < lone.job->embedded_end(lone.row);
  const BoundStep& step = bound_for(sizes);
  if (const Prompt& prompt = lone.job->prompt_of(lone.row); sizes.is_embedded)
    prompt.embed(prompt.tokens.size() - lone.job->embedded_end(lone.row) + lone.first, lone.length);
  step.numbers[0] = end - sizes.length;
  step.numbers[1] = rows[0].job->reach_at(rows[0].row, rows[0].first);
  for (int64_t number = 0; number < sizes.rows; ++number) write_row(rows[number], number, sizes, end, step);
  step.run();
  steps += 1;
  read_tokens += static_cast<double>(sizes.rows * sizes.length);

  const size_t vocabulary = step.logits.size() / rows.size();
  for (size_t number = 0; number < rows.size(); ++number) {
    const StepRow& row = rows[number];
    const size_t known = row.job->tokens_of(row.row).size();
    row.state().read = std::min(row.end(), known);
    const Scores logits = step.logits.subspan(number * vocabulary, vocabulary);
    if (row.end() >= known) row.state().logits.emplace_back(logits.begin(), logits.end());
  }
}

void Stepper::encode(const Source& source, const Slots& slots) {
  if (cache_.grow(model_)) unbind();
  std::vector<int64_t> written(slots.size());
  std::ranges::transform(slots.all(), written.begin(), written_to);
  source.encode(written);
}

}  // namespace fusee::generate
