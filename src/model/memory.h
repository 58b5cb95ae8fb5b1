#pragma once

#include <span>

#include "runtime/device.h"

namespace fusee {

/// Memory that a program on this device can read and write: CUDA's own, or else the host's.
class Memory {
 public:
  /// It begins as zeros. `device` is null for the CPU.
  Memory(Device* device, size_t size);

  void* address() const { return memory_.get(); }
  size_t size() const { return size_; }
  void write(const void* contents) { write({static_cast<const std::byte*>(contents), size_}, 0); }
  void write(std::span<const std::byte> part, size_t offset);
  void read(void* contents) const;

 private:
  /// Null unless it is CUDA.
  Device* gpu_;
  size_t size_;
  DeviceMemory memory_;
};

bool is_cuda(const Device* device);

/// For `LoadOptions::allocate`. It keeps what is given back for the next call, which is safe on a single stream.
std::function<DeviceMemory(size_t)> cuda_allocator(Device& device);

}  // namespace fusee
