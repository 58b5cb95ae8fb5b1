#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "core/counters.h"
#include "runtime/call.h"

namespace fusee {

inline std::atomic<double>& capture_count = counter("captures");
inline std::atomic<double>& replay_count = counter("replays");

/// Capture and replay, on any device. A `Plan` is all that follows from a call's sizes, with its launches bound to the
/// addresses that it last ran with: making one is a capture, and using it again is a replay.
template <class Plan>
class Captures {
 public:
  /// Without `capture`, only the last plan is kept and nothing is counted.
  explicit Captures(bool capture) : capture_(capture) {}

  bool captures(const Call& call) const { return capture_ && call.capture != no_capture; }

  /// `arguments` are those of the plan's constructor, and of its `resize`, after the sizes. That gives a plan other
  /// sizes but keeps its launches, or else returns false.
  template <class... Arguments>
  Plan& plan_for(const Call& call, const Arguments&... arguments) {
    const int64_t choice = captures(call) ? call.capture : int64_t{no_capture};
    std::list<Entry>& entries = choice == capture_by_sizes ? by_sizes_ : by_choice_[choice];
    auto found =
        std::ranges::find_if(entries, [&](const Entry& entry) { return std::ranges::equal(entry.sizes, call.sizes); });
    if (found == entries.end() && choice >= 0 && !entries.empty() &&
        entries.front().plan.resize(call.sizes, arguments...)) {
      found = entries.begin();
      found->sizes.assign(call.sizes.begin(), call.sizes.end());
    }
    const bool is_new = found == entries.end();
    if (is_new) {
      if (entries.size() == (choice == capture_by_sizes ? most_plans : 1)) entries.pop_back();
      entries.emplace_front(call.sizes, arguments...);
    } else {
      entries.splice(entries.begin(), entries, found);
    }
    if (captures(call)) (is_new ? capture_count : replay_count) += 1;
    return entries.front().plan;
  }

 private:
  static constexpr size_t most_plans = 32;

  struct Entry {
    template <class... Arguments>
    explicit Entry(std::span<const int64_t> sizes, const Arguments&... arguments)
        : sizes(sizes.begin(), sizes.end()), plan(sizes, arguments...) {}

    std::vector<int64_t> sizes;
    Plan plan;
  };

  bool capture_;
  /// The one used last comes first.
  std::list<Entry> by_sizes_;
  /// One for each.
  std::map<int64_t, std::list<Entry>> by_choice_;
};

}  // namespace fusee
