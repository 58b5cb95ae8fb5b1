#include <fmt/core.h>

#include "cli/compiling/commands.h"
#include "cli/input_files.h"
#include "core/join.h"
#include "core/log.h"

namespace fusee::cli {

Report build(BuildArguments arguments) {
  auto& [archive, output, options, is_quiet, calibration] = arguments;
  for (const std::string& file : calibration)
    options.calibration.push_back(
        {file, [file](const Interface& interface) { return read_inputs({file}, interface.inputs); }});
  if (output.empty()) output = std::filesystem::path(archive).replace_extension(".fusee");
  Stopwatch watch;
  double seconds = 0;
  // Nobody waits for a build that is over within this time.
  constexpr double patience = 0.5;
  options.progress = [&, shows = !is_quiet](const std::string& step) {
    seconds += watch.lap();
    if (shows && (seconds > patience || step.starts_with("tuning")))
      fmt::print(stderr, "{:5.1f} s  {}\n", seconds, step);
  };
  const BuildReport built = build_model(archive, output, options);
  seconds += watch.lap();
  for (const std::string& note : built.notes) fmt::print(stderr, "fusee: note: {}.\n", note);
  Report report{{{"output", output},
                 {"bytes", built.bytes},
                 {"targets", built.targets},
                 {"notes", built.notes},
                 {"seconds", seconds}},
                fmt::format("Wrote {} ({}) for {} in {:.1f} s.\n", output, describe_bytes(built.bytes),
                            join(built.targets), seconds)};
  add_calibrated_error(built.calibrated_error, report);
  return report;
}

}  // namespace fusee::cli
