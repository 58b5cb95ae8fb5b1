#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/cuda/driver.h"

namespace fusee::cuda {

/// Times the steps of one call by events on its stream.
class Timeline {
 public:
  explicit Timeline(Stream stream);

  /// The step is what has gone into the stream since the last mark.
  void mark(size_t step);
  /// Waits for the stream.
  void read(std::span<double> step_seconds) const;

 private:
  struct Destroy {
    void operator()(Event event) const { driver().destroy_event.unchecked(event); }
  };

  struct Mark {
    size_t step;
    std::unique_ptr<OpaqueEvent, Destroy> event;
  };

  Stream stream_;
  /// The first is the start.
  std::vector<Mark> marks_;
};

}  // namespace fusee::cuda
