#include "model/memory.h"

#include <bit>
#include <cstring>
#include <map>

#include "runtime/cuda/device.h"
#include "runtime/pages.h"
#include "runtime/places.h"

namespace fusee {
namespace {

cuda::Context context_of(Device& device) { return static_cast<cuda::Gpu&>(device).context(); }
cuda::Address address_of(const void* pointer) { return reinterpret_cast<cuda::Address>(pointer); }

DeviceMemory allocate_on(Device& device, size_t bytes) {
  const cuda::ContextScope scope(context_of(device));
  cuda::Address address = 0;
  cuda::driver().allocate(&address, bytes);
  return {reinterpret_cast<void*>(address), [&device](void* memory) {
            cuda::Context previous = nullptr;
            cuda::driver().get_context.unchecked(&previous);
            cuda::driver().set_context.unchecked(context_of(device));
            cuda::driver().release.unchecked(address_of(memory));
            cuda::driver().set_context.unchecked(previous);
          }};
}

}  // namespace

bool is_cuda(const Device* device) { return device != nullptr && device->properties.kind == DeviceKind::cuda; }

Memory::Memory(Device* device, size_t size) : gpu_(is_cuda(device) ? device : nullptr), size_(size) {
  const size_t room = padded(static_cast<int64_t>(size), sizeof(uint32_t));
  if (gpu_ == nullptr) {
    const Pages pages(room);
    memory_.reset(pages.data(), [pages](void*) {});
    return;
  }
  memory_ = allocate_on(*gpu_, room);
  const cuda::ContextScope scope(context_of(*gpu_));
  cuda::driver().fill_words(address_of(address()), 0, room / sizeof(uint32_t), nullptr);
}

void Memory::write(std::span<const std::byte> part, size_t offset) {
  if (part.empty()) return;
  std::byte* const place = static_cast<std::byte*>(address()) + offset;
  if (gpu_ == nullptr) return static_cast<void>(std::memcpy(place, part.data(), part.size()));
  const cuda::ContextScope scope(context_of(*gpu_));
  cuda::driver().upload(address_of(place), part.data(), part.size(), nullptr);
  cuda::driver().synchronize_stream(nullptr);
}

void Memory::read(void* contents) const {
  if (size_ == 0) return;
  if (gpu_ == nullptr) return static_cast<void>(std::memcpy(contents, address(), size_));
  const cuda::ContextScope scope(context_of(*gpu_));
  cuda::driver().download(contents, address_of(address()), size_, nullptr);
  cuda::driver().synchronize_stream(nullptr);
}

std::function<DeviceMemory(size_t)> cuda_allocator(Device& device) {
  struct Idle {
    std::mutex mutex;
    std::multimap<size_t, DeviceMemory> by_size;
  };
  return [&device, idle = std::make_shared<Idle>()](size_t bytes) -> DeviceMemory {
    // Powers of two, so that calls of many sizes leave few blocks.
    const size_t size = std::bit_ceil(bytes);
    std::unique_lock lock(idle->mutex);
    const auto found = idle->by_size.extract(size);
    lock.unlock();
    DeviceMemory block = found ? found.mapped() : allocate_on(device, size);
    return {block.get(), [idle, size, block](void*) {
              const std::lock_guard giving_back(idle->mutex);
              idle->by_size.emplace(size, block);
            }};
  };
}

}  // namespace fusee
