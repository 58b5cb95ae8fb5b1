#pragma once

#include "runtime/device.h"

namespace fusee {

/// A loaded Program. Any number of threads may run it at once.
class Executable {
 public:
  explicit Executable(Program program, LoadOptions options = {});
  Executable(const Executable&) = delete;

  const Program& program() const { return program_; }
  /// Whether these sizes meet what was assumed while tracing.
  bool accepts(std::span<const int64_t> sizes) const;
  /// On CUDA this only queues the work, and a fault is raised by a later call or by `Device::synchronize`.
  void run(const Call& call) const;

 private:
  Program program_;
  LoadOptions options_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace fusee
