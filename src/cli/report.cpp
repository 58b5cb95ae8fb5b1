#include <fmt/core.h>

#include "cli/commands.h"

namespace fusee::cli {

std::string describe_bytes(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} bytes", bytes);
  const auto amount = static_cast<double>(bytes);
  return amount < 1e6   ? fmt::format("{:.1f} kB", amount / 1e3)
         : amount < 1e9 ? fmt::format("{:.1f} MB", amount / 1e6)
                        : fmt::format("{:.2f} GB", amount / 1e9);
}

void add_calibrated_error(const std::optional<double>& error, Report& report) {
  report.json["calibrated_error"] = error ? nlohmann::ordered_json(*error) : nlohmann::ordered_json();
  if (error) report.text += fmt::format("Calibration leaves an error of {:.2f}%.\n", 100 * *error);
}

}  // namespace fusee::cli
