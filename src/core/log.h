#pragma once

#include <chrono>
#include <string_view>

namespace fusee {

/// Writes a line to standard error if FUSEE_LOG is set.
void log_line(std::string_view message);

class Stopwatch {
 public:
  /// The seconds since the last lap, or since construction.
  double lap();

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace fusee
