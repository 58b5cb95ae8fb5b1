#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "runtime/cuda/driver.h"
#include "runtime/device.h"

namespace fusee::cuda {

/// A device's primary context, which is PyTorch's too, and what all programs on it share.
///
/// Functions and fault words are never freed. Queued work and users' own graphs may name them after their program is
/// gone, and programs with the same kernel or the same source line share them.
class Gpu final : public Device {
 public:
  explicit Gpu(int index);

  std::unique_ptr<Engine> load(const Program& program, const LoadOptions& options) override;
  void synchronize() override;

  Context context() const { return context_; }

  // These need the context to be the thread's.
  Function function(const DeviceFunction& code);
  /// Where kernels report `fault`: host memory, so that looking at it costs no synchronisation.
  Address fault_word(const Fault& fault);
  /// Raises a fault that a kernel has reported so far, if there is one.
  void raise_pending_fault();
  /// Keeps memory until the process ends.
  void keep(DeviceMemory memory);

 private:
  struct alignas(16) FaultWord {
    volatile int32_t is_set;
  };

  Context context_ = nullptr;
  FaultWord* fault_words_ = nullptr;
  Address mapped_fault_words_ = 0;
  std::atomic<size_t> fault_count_ = 0;

  std::mutex mutex_;
  std::vector<Fault> faults_;
  std::unordered_map<std::string, Function> functions_by_source_;
  std::vector<DeviceMemory> kept_;
};

}  // namespace fusee::cuda
