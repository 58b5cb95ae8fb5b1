#pragma once

#include <memory>

#include "runtime/call.h"

namespace fusee {

class Device;

/// CUDA memory, which the host's allocator gives back for reuse only behind the work of the stream that asked for it.
using DeviceMemory = std::shared_ptr<void>;

struct LoadOptions {
  /// Null for the CPU.
  Device* device = nullptr;
  /// Keeps the launches of each set of sizes bound, so that a later call only replays them.
  bool capture = false;
  /// Inputs that keep their value for as long as they keep their address, and so may stay on an OpenCL device.
  std::vector<size_t> frozen;
  /// Inputs and outputs of a CUDA program that lie in host memory. A call waits for the device if it writes any.
  std::vector<size_t> host_inputs;
  std::vector<size_t> host_outputs;
  /// Gives memory for the stream of the running call, or for `stream` while the program is being loaded.
  std::function<DeviceMemory(size_t bytes)> allocate;
  void* stream = nullptr;
};

/// A Program as a device has loaded it. Any number of threads may run it at once.
class Engine {
 public:
  virtual ~Engine() = default;
  virtual void run(const Call& call) = 0;
};

struct DeviceProperties {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;
  std::string name;
  /// OpenCL may also run on the CPU.
  bool is_gpu = true;
  /// Whether kernels can read the host's memory where it lies.
  bool shares_memory = false;
  int processors = 1;
  /// The most that a block may have.
  int threads = 1;
  int64_t shared_bytes = 0;
  bool has_f64 = true;
  bool has_64_bit_atomics = true;
  /// CUDA's compute capability, as in 90.
  int architecture = 0;
};

class Device {
 public:
  virtual ~Device() = default;
  /// Both arguments outlive the result.
  virtual std::unique_ptr<Engine> load(const Program& program, const LoadOptions& options) = 0;
  /// Waits for all calls, and raises a fault that none has raised yet. Only CUDA's calls return before they end.
  virtual void synchronize() {}

  DeviceProperties properties;
};

/// Loads the driver if this is its first use. The device stays open until the process ends.
/// OpenCL's devices are numbered across its platforms, GPUs first.
Device& open_device(DeviceKind kind, int index);

/// The same, but null unless the device is open already.
Device* find_open_device(DeviceKind kind, int index);

}  // namespace fusee
