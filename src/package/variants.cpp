#include "package/variants.h"

#include <algorithm>
#include <random>
#include <set>

#include "core/join.h"
#include "core/log.h"
#include "graph/specialize.h"
#include "runtime/call.h"

namespace fusee {
namespace {

using Sizes = std::vector<int64_t>;

constexpr size_t most_variants = 16;
constexpr int most_attempts = 64;
/// A recording's cost may grow with a size, as that of a recurrent layer does.
constexpr int64_t largest_probe = 1 << 14;

Sizes telling_values(const SizeRange& range) {
  const auto [least, highest, example] = range;
  // Zeros are tried apart.
  const int64_t lowest = least == 0 ? 1 : least;
  Sizes values{lowest, example + 1, example - 1, 2 * example + 1, 4 * example, example / 2, highest, largest_probe - 1};
  for (int64_t step = 1; step < 8; ++step) values.push_back(lowest + step);
  for (int64_t power = 16; power < largest_probe; power *= 4) values.push_back(power);
  std::erase_if(values, [&](int64_t value) {
    return value < lowest || value > std::min(range.highest, std::max(largest_probe, range.example + 1));
  });
  return values;
}

/// The likeliest come first: each size by itself, and then several at once.
std::vector<Sizes> probes_for(const std::vector<SizeRange>& ranges, const Sizes& example) {
  std::vector<Sizes> values;
  std::ranges::transform(ranges, std::back_inserter(values), telling_values);
  std::vector<Sizes> probes;
  for (size_t rank = 0; std::ranges::any_of(values, [&](const Sizes& own) { return rank < own.size(); }); ++rank)
    for (size_t id = 0; id < ranges.size(); ++id)
      if (rank < values[id].size()) probes.emplace_back(example)[id] = values[id][rank];
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): builds repeat.
  for (size_t count = 0; ranges.size() > 1 && count < 256; ++count) {
    Sizes& probe = probes.emplace_back(example);
    for (size_t id = 0; id < ranges.size(); ++id)
      probe[id] = values[id][count == 0 || random() % 3 == 0 ? 0 : random() % values[id].size()];
  }
  return probes;
}

/// The sizes that a recording holds at one value, and its first guard to do so.
std::map<int, size_t> pinned_in(const Graph& graph) {
  std::map<int, size_t> pinned;
  for (size_t i = 0; i < graph.guards.size(); ++i)
    for (const Sym& value : {graph.guards[i].value, -graph.guards[i].value})
      if (const Atom* symbol = lone_symbol(value); symbol != nullptr && graph.guards[i].is_equality)
        pinned.try_emplace(symbol->id, i);
  return pinned;
}

class Explorer {
 public:
  Explorer(const pt2::Archive& archive, pt2::CustomOperators& custom)
      : archive_(archive), custom_(custom), signature_(pt2::signature_of(archive.program())) {
    for (const SizeRange& range : signature_.interface.sizes) example_.push_back(range.example);
  }

  Variants run() {
    found_.interface = signature_.interface;
    found_.notes = signature_.notes;
    found_.recordings.push_back(record(example_));
    for (const Sizes& probe : probes_for(signature_.interface.sizes, example_))
      if (is_open(probe)) attempt(probe);
    std::erase_if(refused_, [&](const auto& refusal) { return !is_open(refusal.first); });
    if (!refused_.empty())
      found_.notes.push_back(fmt::format("there is no program for some sizes in range, such as {}: {}",
                                         spell(refused_[0].first), refused_[0].second));
    record_for_other_data();
    add_empty_variants();
    return finish();
  }

  Variants run_steps() {
    found_.interface = signature_.interface;
    // Of the tokens, [planes, rows, length].
    const Shape& sizes = found_.interface.inputs.at(1).type.sizes;
    const Atom* rows = lone_symbol(sizes.at(1));
    const Atom* length = lone_symbol(sizes.at(2));
    std::vector<std::vector<const Atom*>> kinds{{rows, length}, {length}};
    if (length != nullptr) kinds.push_back({rows});
    for (std::vector<const Atom*>& ones : kinds) {
      std::erase(ones, nullptr);
      Sizes own = example_;
      for (const Atom* size : ones) own[size->id] = 1;
      Graph& graph = found_.recordings.emplace_back(record(own)).graph;
      for (const Atom* size : ones) graph.guards.push_back({graph.sizes[size->id] - 1, true});
    }
    return finish();
  }

 private:
  Variants finish() {
    found_.interface.outputs = found_.recordings[0].outputs;
    for (pt2::Recorded& recording : found_.recordings) {
      for (size_t i = 0; i < found_.interface.inputs.size(); ++i)
        found_.interface.inputs[i].is_written |= recording.is_written[i];
      std::map<int, Sym> constants;
      for (const auto& [id, guard] : pinned_in(recording.graph)) constants[id] = recording.graph.sizes[id].hint();
      recording.graph = specialize(recording.graph, constants);
    }
    return std::move(found_);
  }

  pt2::Recorded record(const Sizes& sizes, const Guesses& guesses = {}) {
    const auto read = [&](const pt2::StoredTensor& tensor) { return archive_.read(tensor); };
    // A size of 0 gets a recording of its own, so that all others can count on at least 1.
    pt2::Signature narrowed = signature_;
    for (size_t id = 0; id < sizes.size(); ++id)
      if (SizeRange& range = narrowed.interface.sizes[id]; range.lowest == 0)
        sizes[id] == 0 ? range.highest = 0 : range.lowest = 1;
    return pt2::record(archive_.program(), read, narrowed, sizes, custom_, guesses);
  }

  std::string name_of_size(int id) const { return describe_size(Sym::size(id, 0, 0), found_.interface); }

  std::string spell(const Sizes& sizes) const {
    return join(sizes, [&, id = 0](int64_t size) mutable { return fmt::format("{} = {}", name_of_size(id++), size); });
  }

  /// Whether a call may have these sizes, but no recording accepts them.
  bool is_open(const Sizes& sizes) const {
    return std::ranges::all_of(found_.interface.conditions,
                               [&](const Condition& condition) { return condition.value.evaluate(sizes) >= 0; }) &&
           std::ranges::none_of(found_.recordings,
                                [&](const pt2::Recorded& it) { return all_hold(it.graph.guards, sizes); });
  }

  void attempt(const Sizes& sizes) {
    if (found_.recordings.size() == most_variants || ++attempts_ > most_attempts) {
      refused_.emplace_back(sizes, "the model asks too many questions about its sizes");
      return;
    }
    try {
      pt2::Recorded recording = record(sizes);
      if (fixes_a_size(recording, sizes)) return;
      log_line(fmt::format("a variant for {}", spell(sizes)));
      found_.recordings.push_back(std::move(recording));
    } catch (const pt2::MissingOperators& error) {
      refused_.emplace_back(sizes, error.first_reason);
    } catch (const Unsupported& error) {
      refused_.emplace_back(sizes, error.what());
    }
  }

  /// Tries each recording's sizes with one of them 0, and with all that have the same value 0, as the lengths of a
  /// cache in each layer would be. Many models fail on such inputs in eager too, so a failure is no news.
  void add_empty_variants() {
    const std::vector<SizeRange>& ranges = signature_.interface.sizes;
    const size_t most = found_.recordings.size() + most_variants;
    std::set<Sizes> tried;
    for (size_t base = 0; base < found_.recordings.size(); ++base)
      for (size_t id = 0; id < ranges.size(); ++id)
        for (const bool is_alone : {false, true}) {
          Sizes sizes;
          std::ranges::transform(found_.recordings[base].graph.sizes, std::back_inserter(sizes), &Sym::hint);
          sizes.resize(ranges.size());
          for (size_t other = 0; other < ranges.size(); ++other)
            if (ranges[other].lowest == 0 && (other == id || (!is_alone && example_[other] == example_[id])))
              sizes[other] = 0;
          if (found_.recordings.size() == most || std::ssize(tried) == most_attempts) return;
          if (!is_open(sizes) || !tried.insert(sizes).second) continue;
          try {
            found_.recordings.push_back(record(sizes));
            log_line(fmt::format("a variant for {}", spell(sizes)));
          } catch (const Unsupported& error) {
            log_line(fmt::format("no variant for {}: {}", spell(sizes), error.what()));
          }
        }
  }

  /// Most checks on data fail only for data that eager refuses too, and then so does the recording.
  void record_for_other_data() {
    int attempts = 0;
    for (size_t i = 0; i < found_.recordings.size(); ++i) {
      Sizes sizes;
      for (size_t id = 0; id < example_.size(); ++id) sizes.push_back(found_.recordings[i].graph.sizes[id].hint());
      for (const Guesses& guesses : std::exchange(found_.recordings[i].other_guesses, {})) try {
          if (found_.recordings.size() == most_variants || ++attempts > most_attempts) return;
          pt2::Recorded recording = record(sizes, guesses);
          recording.other_guesses.clear();
          found_.recordings.push_back(std::move(recording));
        } catch (const Unsupported& error) {
          log_line(fmt::format("no variant for other data: {}", error.what()));
        }
    }
  }

  /// A size that each recording pins anew would need a variant for every value, so it keeps that of the example.
  bool fixes_a_size(const pt2::Recorded& recording, const Sizes& sizes) {
    const pt2::Recorded& first = found_.recordings[0];
    const std::map<int, size_t> pinned = pinned_in(recording.graph);
    for (const auto& [id, guard] : pinned_in(first.graph)) {
      if (!pinned.contains(id) || sizes[id] == example_[id] || sizes[id] <= 1) continue;
      const std::string text =
          fmt::format("{} == {}, which {} needs fixed", name_of_size(id), example_[id], first.guard_origins[guard]);
      const Sym difference = first.graph.sizes[id] - example_[id];
      found_.interface.conditions.push_back({min(difference, -difference), text});
      found_.notes.push_back("calls must have " + text);
      std::erase_if(found_.recordings, [&](const pt2::Recorded& it) {
        return pinned_in(it.graph).contains(id) && it.graph.sizes[id].hint() != example_[id];
      });
      return true;
    }
    return false;
  }

  const pt2::Archive& archive_;
  pt2::CustomOperators& custom_;
  pt2::Signature signature_;
  Sizes example_;
  Variants found_;
  int attempts_ = 0;
  std::vector<std::pair<Sizes, std::string>> refused_;
};

}  // namespace

Variants record_variants(const pt2::Archive& archive, pt2::CustomOperators& custom) {
  return Explorer(archive, custom).run();
}

Variants record_steps(const pt2::Archive& archive, pt2::CustomOperators& custom) {
  return Explorer(archive, custom).run_steps();
}

}  // namespace fusee
