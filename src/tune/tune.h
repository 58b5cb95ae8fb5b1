#pragma once

#include "compile/compile.h"
#include "tune/trials.h"

namespace fusee::tune {

inline constexpr double usual_seconds = 10;

struct Settings {
  /// For one graph.
  double seconds = usual_seconds;
  WorkerSettings worker;
  /// Gets a line for people about each site.
  std::function<void(const std::string&)> progress = [](const std::string&) {};
};

/// What earlier tuning has found for the options' hardware.
Schedules stored_schedules(const CompileOptions& options);

/// Searches the graph's sites, but for those that have had as much time before. Each result is stored as it is found.
Schedules tune(const Graph& graph, CompileOptions options, const Settings& settings);

}  // namespace fusee::tune
