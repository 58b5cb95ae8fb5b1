#include "runtime/device.h"

#include <map>
#include <mutex>

#include "core/environment.h"
#include "core/error.h"
#include "core/fork_safety.h"
#include "runtime/cuda/device.h"
#include "runtime/opencl/device.h"

namespace fusee {
namespace {

struct Key {
  DeviceKind kind;
  int index;
  bool copies = kind == DeviceKind::opencl && read_environment().opencl_copy;

  auto operator<=>(const Key&) const = default;
};

std::mutex opening;

/// Never destroyed: when the process ends, the drivers may go first.
std::map<Key, std::unique_ptr<Device>>& devices() {
  static auto* all = new std::map<Key, std::unique_ptr<Device>>;
  return *all;
}

}  // namespace

Device& open_device(DeviceKind kind, int index) {
  require(kind != DeviceKind::cpu, "the CPU needs no opening");
  const Key key{kind, index};
  const ForkSafeLock lock(opening);
  std::unique_ptr<Device>& device = devices()[key];
  if (!device) device = kind == DeviceKind::cuda ? std::make_unique<cuda::Gpu>(index) : opencl::open(index, key.copies);
  return *device;
}

Device* find_open_device(DeviceKind kind, int index) {
  const ForkSafeLock lock(opening);
  return devices()[{kind, index}].get();
}

}  // namespace fusee
