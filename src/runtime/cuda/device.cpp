#include "runtime/cuda/device.h"

#include <algorithm>

#include "core/error.h"
#include "runtime/cuda/engine.h"

namespace fusee::cuda {
namespace {

constexpr size_t most_faults = 4096;

}  // namespace

Gpu::Gpu(int index) {
  driver().initialize(0);
  int count = 0;
  driver().count_devices(&count);
  require(index >= 0 && index < count, "fusee: there is no device cuda:{}. This machine has {}.", index, count);
  int device = 0;
  driver().get_device(&device, index);
  const auto attribute = [&](int id) {
    int value = 0;
    driver().device_attribute(&value, id, device);
    return value;
  };
  char name[256] = "";
  driver().device_name(name, sizeof name, device);
  properties = {.kind = DeviceKind::cuda,
                .index = index,
                .name = name,
                .processors = attribute(device_processors),
                .threads = attribute(device_threads),
                .shared_bytes = attribute(device_shared_bytes),
                .architecture = 10 * attribute(device_major) + attribute(device_minor)};
  driver().retain_primary_context(&context_, device);

  const ContextScope scope(context_);
  void* words = nullptr;
  driver().allocate_host(&words, most_faults * sizeof(FaultWord), host_memory_mapped);
  driver().map_host(&mapped_fault_words_, words, 0);
  fault_words_ = static_cast<FaultWord*>(words);
  std::uninitialized_value_construct_n(fault_words_, most_faults);
  // These two stand in once the words run out.
  for (Fault::Kind kind : {Fault::Kind::index_out_of_range, Fault::Kind::division_by_zero})
    fault_word({kind, "a compiled graph"});
}

std::unique_ptr<Engine> Gpu::load(const Program& program, const LoadOptions& options) {
  require(options.allocate != nullptr, "a CUDA program needs an allocator");
  const ContextScope scope(context_);
  return make_engine(*this, program, options);
}

void Gpu::synchronize() {
  const ContextScope scope(context_);
  driver().synchronize_context();
  raise_pending_fault();
}

Function Gpu::function(const DeviceFunction& code) {
  require(!code.binary.empty(), "the kernel {} has no machine code", code.name);
  const std::lock_guard lock(mutex_);
  Function& known = functions_by_source_[code.name + code.source];
  if (known != nullptr) return known;
  Module module = nullptr;
  Function function = nullptr;
  try {
    driver().load_module(&module, code.binary.data());
    driver().get_function(&function, module, code.name.c_str());
  } catch (const Error& error) {
    const int version = driver_version();
    fail("{}. The driver is for CUDA {}.{}, and runs no kernels from a later major release", error.what(),
         version / 1000, version % 1000 / 10);
  }
  if (code.shared_bytes > 48 * 1024)
    driver().set_function_attribute(function, function_shared_bytes, static_cast<int>(code.shared_bytes));
  // A processor changes its split between cache and shared memory only when idle. With one split for all kernels, the
  // next can start beside the last.
  driver().set_function_attribute(function, function_carve_out, carve_out_most_shared);
  return known = function;
}

Address Gpu::fault_word(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  const bool is_full = faults_.size() == most_faults;
  const auto found = std::ranges::find_if(faults_, [&](const Fault& known) {
    return known.kind == fault.kind && (is_full || known.origin == fault.origin);
  });
  const size_t index = found - faults_.begin();
  if (index == faults_.size()) faults_.push_back(fault);
  fault_count_ = faults_.size();
  return mapped_fault_words_ + index * sizeof(FaultWord);
}

void Gpu::raise_pending_fault() {
  const auto is_set = [](const FaultWord& word) { return word.is_set != 0; };
  if (std::ranges::none_of(std::span(fault_words_, fault_count_.load()), is_set)) return;
  // The rest of the bad call may report more, and it must raise only once.
  driver().synchronize_context();
  const std::lock_guard lock(mutex_);
  const std::span words(fault_words_, faults_.size());
  const auto first = std::ranges::find_if(words, is_set);
  if (first == words.end()) return;
  for (FaultWord& word : words) word.is_set = 0;
  raise(faults_[first - words.begin()], ". CUDA runs behind the host, so this may come from an earlier call.");
}

void Gpu::keep(DeviceMemory memory) {
  const std::lock_guard lock(mutex_);
  kept_.push_back(std::move(memory));
}

}  // namespace fusee::cuda
