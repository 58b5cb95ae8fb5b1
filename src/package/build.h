// From a `.pt2` archive to a `.fusee` file.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "calibrate/calibration.h"
#include "package/examples.h"
#include "tune/tune.h"

namespace fusee {

struct BuildOptions {
  /// As `expand_targets` takes them.
  std::vector<std::string> targets;
  /// Packs the weights of linear layers. A weight format implies it.
  bool freeze = false;
  std::string weight_format;
  std::map<std::string, bool> passes;
  /// Of the custom operators.
  std::vector<std::string> schemas;
  /// What errors call the archive, if not its path.
  std::string archive_name;
  /// Hears of each step before it begins. It may throw to end the build.
  std::function<void(const std::string& step)> progress = [](const std::string&) {};
  /// If set, the best target that this machine can run is tuned first. Its device and progress are filled in.
  std::optional<tune::Settings> tuning;
  /// Patterns for the names of the parameters that a weight format leaves alone.
  std::vector<std::string> keep_exact;
  /// PyTorch's switches, which matter only to GPUs.
  bool is_deterministic = false;
  bool allows_tf32 = false;
  /// Calls to calibrate an integer format with.
  std::vector<Example> calibration;
  /// Results are zeros at the positions that attention's masks hide.
  bool skip_padding = false;
  /// Set if the archive is a step of generation.
  std::optional<Generation> generation;
  /// What a calibration has found already, in place of calls.
  std::optional<Calibration> calibrated;
  /// Bytes to store as they are, by name.
  std::map<std::string, std::string> attachments;
};

struct BuildReport {
  uint64_t bytes = 0;
  std::vector<std::string> targets;
  /// What the user should know, such as that a size had to be fixed.
  std::vector<std::string> notes;
  /// As in `Description`.
  std::optional<double> calibrated_error;
};

/// After a failure, what was at `output` is still whole.
BuildReport build_model(const std::filesystem::path& archive, const std::filesystem::path& output,
                        const BuildOptions& options);

}  // namespace fusee
