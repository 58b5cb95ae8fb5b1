#pragma once

#include <nlohmann/json.hpp>
#include <optional>

namespace fusee::cli {

/// What a command has to say: to programs, and to people.
struct Report {
  nlohmann::ordered_json json;
  std::string text;
};

struct RunArguments {
  std::string model;
  /// Each is a file, or `name=file`.
  std::vector<std::string> inputs;
  std::string output;
  std::string state;
  std::string target;
  std::vector<std::string> plugins;
  int threads = 0;
  bool share = false;
};

struct BenchArguments {
  std::vector<std::string> models;
  std::vector<std::string> targets;
  /// As for `run`. Inputs that no file gives are made up.
  std::vector<std::string> inputs;
  /// Each is as "8x128": a value for each of the sizes that may vary.
  std::vector<std::string> sizes;
  std::vector<std::string> plugins;
  std::string trace;
  double seconds = 2;
  int threads = 0;
  bool share = false;
};

Report bench(const BenchArguments& arguments);
Report run(const RunArguments& arguments);
Report inspect(const std::string& path, bool lists_kernels);

/// As in "90.3 MB".
std::string describe_bytes(uint64_t bytes);
/// Adds the error that calibration has left, if any was measured.
void add_calibrated_error(const std::optional<double>& error, Report& report);

}  // namespace fusee::cli
