#pragma once

#include "measure/race.h"

namespace fusee::measure {

/// One race of a sweep.
struct Heat {
  /// Empty if there is no sweep.
  std::string size;
  Outcome outcome;
};

std::string as_table(const std::vector<Heat>& heats);

/// With every sample, and the hardware. `device` is the name of a GPU that took part, if any did.
std::string as_json(const std::vector<Heat>& heats, const std::string& device);

/// With three digits, as in "12.3 ms".
std::string describe_seconds(double seconds);

}  // namespace fusee::measure
