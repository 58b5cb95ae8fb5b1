// The commands that need the compiler.
#pragma once

#include "cli/commands.h"
#include "package/build.h"

namespace fusee::cli {

struct BuildArguments {
  std::string archive;
  std::string output;
  BuildOptions options;
  bool is_quiet = false;
  /// A file of tensors for each call.
  std::vector<std::string> calibration;
};

Report build(BuildArguments arguments);
Report cache(bool clears);

}  // namespace fusee::cli
