#include "backend/gpu/targets.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "runtime/device.h"

namespace fusee::gpu {

DeviceTarget cuda_target(int architecture) {
  const int64_t shared_kib = architecture == 90 || architecture == 100 ? 227
                             : architecture == 80                      ? 163
                             : architecture > 80                       ? 99
                                                                       : 64;
  const GpuLimits gpu{.processors = architecture >= 90 ? 132 : 108,
                      .threads = 1024,
                      .shared_bytes = shared_kib * 1024,
                      .orders_scatters = false,
                      .has_warps = true,
                      .has_tensor_cores = architecture >= 80,
                      .has_fp8_cores = architecture >= 89,
                      .has_clusters = architecture >= 90};
  return {gpu_target(fmt::format("sm_{}", architecture), gpu), Dialect::cuda, architecture};
}

DeviceTarget target_of(const DeviceProperties& device) {
  if (device.kind == DeviceKind::cuda) {
    DeviceTarget result = cuda_target(device.architecture);
    result.target.gpu->processors = device.processors;
    result.target.gpu->shared_bytes = device.shared_bytes;
    return result;
  }
  // A driver may allow a kernel fewer threads than the device's most, but tells only once it is built. 256 always fit
  // the registers. A CPU's local memory is just its cache, and kernels gain nothing by asking for more than a GPU has.
  const GpuLimits gpu{.processors = device.processors,
                      .threads = static_cast<int>(std::bit_floor(std::min<unsigned>(device.threads, 256))),
                      .shared_bytes = std::min<int64_t>(device.shared_bytes, 64 * 1024),
                      .has_f64 = device.has_f64,
                      .has_64_bit_atomics = device.has_64_bit_atomics};
  return {gpu_target("opencl", gpu), Dialect::opencl, 0, device.name};
}

}  // namespace fusee::gpu
