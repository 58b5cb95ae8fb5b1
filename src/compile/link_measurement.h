#pragma once

#include <functional>

#include "compile/cost_model.h"

namespace fusee {

/// The work that the host lends for timing a process group. Collectives and kernels may run asynchronously.
struct LinkProbes {
  using Work = std::function<void()>;
  /// Starts a collective, and gives what waits for it.
  using Start = std::function<Work()>;

  /// Makes the buffers for a collective of a kind and of so many bytes.
  std::function<Start(const std::string& kind, int64_t bytes)> prepare;
  /// Enough that the time is not mostly latency.
  int64_t many_bytes = 0;
  Work multiply;
  double multiply_flops = 0;
  Work read;
  double read_bytes = 0;
  Work synchronize;
};

/// All ranks of the group must call it together.
Link measure_link(const LinkProbes& probes);

}  // namespace fusee
