#pragma once

#include <filesystem>

#include "compile/compile.h"

namespace fusee::tune {

struct Result {
  /// For people who read the file.
  std::string name;
  Choices choices;
  double gain = 1;
  /// The seconds that its graph was given. Only more are a reason to try again.
  double budget = 0;
};

/// What tuning has found on one kind of hardware: a JSON file, which other processes may be adding to.
class Store {
 public:
  /// A file that is missing or damaged counts as empty.
  explicit Store(std::string hardware);

  /// Null if the site has not been tuned.
  const Result* find(const std::string& key) const;
  void add(const std::string& key, Result result);
  /// Merges what was added into the file. Throws if that cannot be written.
  void save();

  /// As they are now.
  Schedules schedules() const;
  const std::filesystem::path& path() const { return path_; }

 private:
  /// By the hash of a site's key.
  using Results = std::map<std::string, Result>;

  std::optional<Results> read() const;

  std::string hardware_;
  std::filesystem::path path_;
  Results results_;
  Results added_;
};

}  // namespace fusee::tune
