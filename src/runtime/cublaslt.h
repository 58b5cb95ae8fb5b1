#pragma once

#include "core/function_ref.h"
#include "runtime/cuda_driver.h"
#include "runtime/program.h"

namespace fusee::cublaslt {

/// Queues the step on a stream of `context`, which must be current. The library is loaded at the first call.
void run(const MatmulStep& step, std::span<const int64_t> sizes, FunctionRef<void*(BufferId)> address_of,
         cuda::Context context, cuda::Stream stream);

}  // namespace fusee::cublaslt
