#pragma once

#include "core/function_ref.h"
#include "runtime/cuda/driver.h"
#include "runtime/program.h"

namespace fusee::cublaslt {

/// Loads the library for `context`, which must be current. Throws if it is missing or does not suit the driver.
void start(cuda::Context context);

/// Queues the step on a stream of `context`, which must be current.
void run(const MatmulStep& step, std::span<const int64_t> sizes, FunctionRef<void*(BufferId)> address_of,
         cuda::Context context, cuda::Stream stream);

}  // namespace fusee::cublaslt
