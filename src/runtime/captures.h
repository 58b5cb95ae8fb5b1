#pragma once

#include <algorithm>
#include <list>
#include <span>
#include <vector>

#include "core/counters.h"

namespace fusee {

/// Capture and replay, on any device. A `Plan` is all that follows from a call's sizes, with its launches bound to the
/// addresses that it last ran with: making one is a capture, and using it again is a replay.
template <class Plan>
class Captures {
 public:
  /// Without `capture`, only the last plan is kept and nothing is counted.
  explicit Captures(bool capture) : capture_(capture) {}

  /// `arguments` are those of the plan's constructor, after the sizes.
  template <class... Arguments>
  Plan& plan_for(std::span<const int64_t> sizes, const Arguments&... arguments) {
    static std::atomic<double>& captures = counter("captures");
    static std::atomic<double>& replays = counter("replays");
    const auto found =
        std::ranges::find_if(entries_, [&](const Entry& entry) { return std::ranges::equal(entry.sizes, sizes); });
    const bool is_new = found == entries_.end();
    if (is_new) {
      if (entries_.size() == (capture_ ? most_plans : 1)) entries_.pop_back();
      entries_.emplace_front(sizes, arguments...);
    } else {
      entries_.splice(entries_.begin(), entries_, found);
    }
    if (capture_) (is_new ? captures : replays) += 1;
    return entries_.front().plan;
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
  std::list<Entry> entries_;
};

}  // namespace fusee
