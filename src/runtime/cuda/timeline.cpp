#include "runtime/cuda/timeline.h"

#include <algorithm>

#include "core/error.h"

namespace fusee::cuda {

Timeline::Timeline(Stream stream) : stream_(stream) {
  require(driver().milliseconds_between.unchecked != nullptr,
          "fusee: timing kernels needs a driver for CUDA 12.8 or later");
  mark(0);
}

void Timeline::mark(size_t step) {
  Event event = nullptr;
  driver().create_event(&event, 0);
  marks_.push_back({step, {event, {}}});
  driver().record_event(event, stream_);
}

void Timeline::read(std::span<double> step_seconds) const {
  driver().synchronize_stream(stream_);
  std::ranges::fill(step_seconds, 0);
  for (size_t i = 1; i < marks_.size(); ++i) {
    float milliseconds = 0;
    driver().milliseconds_between(&milliseconds, marks_[i - 1].event.get(), marks_[i].event.get());
    step_seconds[marks_[i].step] = 1e-3 * milliseconds;
  }
}

}  // namespace fusee::cuda
