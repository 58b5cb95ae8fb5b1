#include "core/log.h"

#include <fmt/core.h>

#include <utility>

#include "core/environment.h"

namespace fusee {

void log_line(std::string_view message) {
  if (read_environment().log) fmt::print(stderr, "fusee: {}\n", message);
}

double Stopwatch::lap() {
  const auto now = std::chrono::steady_clock::now();
  return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
}

}  // namespace fusee
