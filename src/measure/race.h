// The one way in which Fusee times anything: for the tuner, for `fusee.benchmark` and for its own benchmarks.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "measure/statistics.h"

namespace fusee::measure {

struct Contestant {
  std::string name;
  /// Makes so many calls, waits for them, and gives the seconds that they took. Nothing means that it has failed.
  std::function<std::optional<double>(int64_t calls)> time;
};

struct Rules {
  /// The race ends after so long, once it has had its fewest rounds.
  double seconds = 1;
  int fewest_rounds = fewest_samples;
  int most_rounds = 1000;
  /// A sample is of as many calls as take this long.
  double sample_seconds = 1e-3;
  /// For each contestant, after its first call.
  double warm_up_seconds = 0;
  /// Whether those that are clearly behind leave early.
  bool drops_stragglers = false;
};

struct Standing {
  enum class End : uint8_t { finished, dropped, failed };

  std::string name;
  End end = End::finished;
  int64_t calls_per_sample = 1;
  /// The seconds of a call, in each round.
  std::vector<double> samples;
  Interval seconds;
  Interval over_fastest;
};

struct Outcome {
  std::vector<Standing> standings;
  /// Nothing if all have failed.
  std::optional<size_t> fastest;
  /// Whether the fastest has a rival, and is ahead of each by more than the noise.
  bool is_clear = false;
};

/// Each round takes one sample of each contestant, in a shuffled order, so that none always inherits another's caches.
Outcome race(const std::vector<Contestant>& contestants, const Rules& rules);

}  // namespace fusee::measure
