#pragma once

#include "runtime/program.h"

namespace fusee {

/// A launch step with its sizes and addresses filled in.
struct BoundLaunch {
  const LaunchStep* step = nullptr;
  int64_t blocks = 0;
  /// The buffers and then the integers.
  std::vector<uint64_t> arguments;
  /// Whether the arguments have changed since the driver was given them. Whoever tells the driver clears it.
  bool is_stale = true;
  /// Among the program's steps.
  size_t position = 0;
};

/// Consecutive launches, or else one step of another kind.
struct Segment {
  std::vector<BoundLaunch> launches;
  const Step* step = nullptr;
};

/// A GPU program's steps for one set of sizes, less the launches that have no blocks.
class BoundLaunches {
 public:
  BoundLaunches(const Program& program, std::span<const int64_t> sizes);
  BoundLaunches(const BoundLaunches&) = delete;

  /// Takes an address for each of the program's `Places`. Only the launches that use a changed one are touched.
  void bind(std::span<const uint64_t> addresses);

  /// Gives the launches the blocks and integers for other sizes. Returns false, and changes nothing, if those need
  /// other launches.
  bool resize(const Program& program, std::span<const int64_t> sizes);

  std::vector<Segment> segments;

 private:
  struct Use {
    size_t segment;
    size_t launch;
    size_t argument;
  };

  /// For each place.
  std::vector<uint64_t> bound_;
  std::vector<std::vector<Use>> uses_;
};

}  // namespace fusee
