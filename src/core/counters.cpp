#include "core/counters.h"

namespace fusee {
namespace {

// A list that only grows, with no lock: a fork in the middle of a look-up must not leave one held in the child.
struct Entry {
  std::string name;
  std::atomic<double> total{0};
  Entry* next = nullptr;
};

std::atomic<Entry*> newest{nullptr};

}  // namespace

std::atomic<double>& counter(const std::string& name) {
  Entry* head = newest.load();
  for (Entry* entry = head; entry != nullptr; entry = entry->next)
    if (entry->name == name) return entry->total;
  auto* entry = new Entry{name, 0, head};
  while (!newest.compare_exchange_weak(entry->next, entry)) {
  }
  return entry->total;
}

std::map<std::string, double> read_counters() {
  std::map<std::string, double> totals;
  for (const char* name : {"graphs", "stages", "kernels_compiled", "kernel_launches", "fallback_calls",
                           "compile_seconds", "arena_bytes", "captures", "replays", "pieces", "pieces_compiled",
                           "cache_hits", "cache_misses", "packed_bytes", "witness_calls"})
    totals[name] = 0;
  // Two threads may have added the same name at once.
  for (const Entry* entry = newest.load(); entry != nullptr; entry = entry->next) totals[entry->name] += entry->total;
  return totals;
}

}  // namespace fusee
