#include "compile/gpu/merge_launches.h"

#include <algorithm>

namespace fusee {
namespace {

/// A result that is made sooner is held longer. These bound what that adds to the arena, and a launch's parameters.
constexpr size_t furthest_move = 4;
constexpr int64_t most_bytes_per_set = 32 << 20;
constexpr size_t most_buffers_per_set = 128;

bool share_a_buffer(const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

struct Set {
  /// All of its jobs as one.
  LaunchJob whole;
  std::vector<size_t> members;

  bool must_precede(const LaunchJob& job) const {
    return !whole.kind || share_a_buffer(whole.writes, job.reads) || share_a_buffer(whole.writes, job.writes) ||
           share_a_buffer(whole.reads, job.writes);
  }

  bool has_room_for(const LaunchJob& job) const {
    return whole.kind == job.kind && whole.bytes + job.bytes <= most_bytes_per_set &&
           whole.reads.size() + whole.writes.size() + job.reads.size() + job.writes.size() <= most_buffers_per_set;
  }

  void add(const LaunchJob& job, size_t number) {
    whole.reads.insert(whole.reads.end(), job.reads.begin(), job.reads.end());
    whole.writes.insert(whole.writes.end(), job.writes.begin(), job.writes.end());
    whole.bytes += job.bytes;
    members.push_back(number);
  }
};

}  // namespace

std::vector<std::vector<size_t>> independent_sets(const std::vector<LaunchJob>& jobs) {
  std::vector<Set> sets;
  // The set that took the last job that was ready at once.
  std::optional<size_t> early;
  for (size_t number = 0; number < jobs.size(); ++number) {
    const LaunchJob& job = jobs[number];
    std::optional<size_t> chosen;
    for (size_t back = 1; job.kind && back <= std::min(sets.size(), furthest_move); ++back) {
      const Set& set = sets[sets.size() - back];
      if (set.must_precede(job)) break;
      if (set.has_room_for(job)) chosen = sets.size() - back;
    }
    if (job.kind && job.is_ready_at_once && early && sets[*early].has_room_for(job)) chosen = early;
    if (!chosen) {
      chosen = sets.size();
      sets.push_back({{.kind = job.kind}});
    }
    sets[*chosen].add(job, number);
    if (job.kind && job.is_ready_at_once) early = chosen;
  }
  std::vector<std::vector<size_t>> numbers;
  for (Set& set : sets) numbers.push_back(std::move(set.members));
  return numbers;
}

}  // namespace fusee
