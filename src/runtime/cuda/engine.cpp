#include "runtime/cuda/engine.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "runtime/call_outs.h"
#include "runtime/captures.h"
#include "runtime/cuda/cublaslt.h"
#include "runtime/cuda/launches.h"
#include "runtime/places.h"
#include "runtime/workspace_pool.h"

namespace fusee::cuda {
namespace {

constexpr size_t kernel_alignment = 16;
/// What NVIDIA's libraries ask of their scratch memory.
constexpr size_t arena_alignment = 256;

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

/// Memory that only grows.
struct Reserve {
  Address at_least(size_t needed, const LoadOptions& options) {
    if (!memory || bytes < needed) {
      memory.reset();
      bytes = padded(static_cast<int64_t>(needed), kernel_alignment);
      memory = options.allocate(bytes);
    }
    return address_of(memory.get());
  }

  DeviceMemory memory;
  size_t bytes = 0;
};

/// What all calls of a program share.
struct Loaded {
  Gpu& gpu;
  const Program& program;
  const LoadOptions& options;
  Places places{program};
  std::vector<Function> functions;
  /// For each place. Only those of constants and faults are filled in.
  std::vector<Address> addresses = std::vector<Address>(places.count);
};

struct Plan {
  Plan(std::span<const int64_t> sizes, const Loaded& loaded)
      : launches(loaded.program, sizes),
        bytes(argument_bytes(loaded.program, sizes)),
        slots(slot_offsets(loaded.program, sizes, arena_alignment)) {
    for (Segment& segment : launches.segments) chains.emplace_back(segment.launches, loaded.program, loaded.functions);
  }

  bool resize(std::span<const int64_t> sizes, const Loaded& loaded) {
    if (!launches.resize(loaded.program, sizes)) return false;
    bytes = argument_bytes(loaded.program, sizes);
    slots = slot_offsets(loaded.program, sizes, arena_alignment);
    for (LaunchChain& chain : chains) chain.follow_blocks();
    return true;
  }

  BoundLaunches launches;
  std::vector<size_t> bytes;
  std::vector<size_t> slots;
  /// One for each segment.
  std::vector<LaunchChain> chains;
};

/// What one running call has to itself. It serves one stream, whose order is what makes reusing its memory safe.
class CudaWorkspace {
 public:
  CudaWorkspace(const Loaded& loaded, Stream stream, bool capture)
      : stream(stream),
        loaded_(loaded),
        places_(loaded.places),
        capture_(capture),
        captures_(capture),
        addresses_(loaded.addresses),
        host_values_(loaded.options.host_inputs.size()) {}

  void run(const Call& call) {
    static std::atomic<double>& kernel_launches = counter("kernel_launches");
    Plan& plan = captures_.plan_for(call, loaded_);
    place_arguments(call, plan.bytes);
    const Address arena = plan.slots.back() > 0 ? arena_.at_least(plan.slots.back(), loaded_.options) : 0;
    for (size_t slot = 0; slot + 1 < plan.slots.size(); ++slot)
      addresses_[places_.first_slot + slot] = arena + plan.slots[slot];
    plan.launches.bind(addresses_);

    CallOuts call_outs(call);
    const auto timeline = call.step_seconds.empty() ? nullptr : std::make_unique<Timeline>(stream);
    for (size_t i = 0; i < plan.chains.size(); ++i) {
      const Segment& segment = plan.launches.segments[i];
      if (segment.step != nullptr) {
        run_between_launches(*segment.step, call, call_outs);
        if (timeline) timeline->mark(segment.step - loaded_.program.steps.data());
      } else if (!timeline && captures_.captures(call)) {
        plan.chains[i].replay(stream);
      } else {
        plan.chains[i].launch(stream, timeline.get());
      }
      kernel_launches += static_cast<double>(segment.launches.size());
    }
    if (timeline) timeline->read(call.step_seconds);
    copy_back(plan.bytes);
    // Only a graph gains by the same addresses. Otherwise, other programs can use the memory until the next call.
    if (!capture_) arena_ = {};
  }

  const Stream stream;

 private:
  /// An input or an output that kernels cannot use where it lies.
  struct Staged {
    size_t place;
    void* home;
    bool is_on_host;
    DeviceMemory memory;
  };

  struct HostValue {
    Reserve reserve;
    std::vector<std::byte> sent;
  };

  void run_between_launches(const Step& step, const Call& call, CallOuts& call_outs) {
    const auto address = [&](BufferId buffer) { return reinterpret_cast<void*>(addresses_[places_.of(buffer)]); };
    if (const auto* matmul = std::get_if<MatmulStep>(&step)) {
      cublaslt::run(*matmul, call.sizes, address, loaded_.gpu.context(), stream);
    } else {
      call_outs.run(describe(std::get<CallOutStep>(step), call.sizes, address));
    }
  }

  void place_arguments(const Call& call, const std::vector<size_t>& bytes) {
    const LoadOptions& options = loaded_.options;
    std::ranges::transform(call.inputs, addresses_.data(), address_of);
    std::ranges::transform(call.outputs, addresses_.data() + places_.first_output, address_of);
    for (size_t i = 0; i < host_values_.size(); ++i) {
      const size_t input = options.host_inputs[i];
      const std::span value(static_cast<const std::byte*>(call.inputs[input]), bytes[input]);
      addresses_[input] = send(value, host_values_[i]);
      if (!loaded_.program.inputs[input].is_written) continue;
      staged_.push_back({input, call.inputs[input], true});
      host_values_[i].sent.clear();
    }
    for (size_t output : options.host_outputs) stage(places_.first_output + output, bytes, true);
    for (size_t place = 0; place < places_.first_constant; ++place) {
      if (addresses_[place] % kernel_alignment == 0 || bytes[place] == 0) continue;
      const Address home = addresses_[place];
      stage(place, bytes, false);
      if (place < places_.first_output) driver().copy(addresses_[place], home, bytes[place], stream);
    }
  }

  void stage(size_t place, const std::vector<size_t>& bytes, bool is_on_host) {
    staged_.push_back({place, reinterpret_cast<void*>(addresses_[place]), is_on_host,
                       loaded_.options.allocate(padded(static_cast<int64_t>(bytes[place]), kernel_alignment))});
    addresses_[place] = address_of(staged_.back().memory.get());
  }

  /// The value is read before this returns, and nothing waits for the stream.
  Address send(std::span<const std::byte> value, HostValue& held) {
    const Address address = held.reserve.at_least(value.size(), loaded_.options);
    if (value.empty() || std::ranges::equal(value, held.sent)) return address;
    held.sent.assign(value.begin(), value.end());
    if (value.size() <= kernel_alignment) {
      uint32_t words[kernel_alignment / sizeof(uint32_t)] = {};
      std::memcpy(words, value.data(), value.size());
      for (size_t i = 0; i * sizeof(uint32_t) < value.size(); ++i)
        driver().fill_words(address + i * sizeof(uint32_t), words[i], 1, stream);
    } else {
      require_no_capture("reads a CPU tensor");
      // From our copy: the driver reads pageable memory at once, but the caller's might be pinned.
      driver().upload(address, held.sent.data(), value.size(), stream);
    }
    return address;
  }

  void copy_back(const std::vector<size_t>& bytes) {
    bool waits = false;
    for (const Staged& staged : staged_) {
      const size_t place = staged.place;
      if (bytes[place] == 0 || (place < places_.first_output && !loaded_.program.inputs[place].is_written)) continue;
      if (staged.is_on_host) {
        require_no_capture("writes a CPU tensor");
        driver().download(staged.home, addresses_[place], bytes[place], stream);
        waits = true;
      } else {
        driver().copy(address_of(staged.home), addresses_[place], bytes[place], stream);
      }
    }
    staged_.clear();
    if (!waits) return;
    driver().synchronize_stream(stream);
    loaded_.gpu.raise_pending_fault();
  }

  void require_no_capture(const char* reason) const {
    require(!is_being_captured(stream), "fusee: this graph {}, so it cannot run inside a CUDA graph's capture", reason);
  }

  const Loaded& loaded_;
  const Places& places_;
  bool capture_;
  Captures<Plan> captures_;
  std::vector<Address> addresses_;
  Reserve arena_;
  std::vector<HostValue> host_values_;
  std::vector<Staged> staged_;
};

class CudaEngine final : public Engine {
 public:
  CudaEngine(Gpu& gpu, const Program& program, const LoadOptions& options) : loaded_{gpu, program, options} {
    for (const DeviceFunction& function : program.device_functions) loaded_.functions.push_back(gpu.function(function));
    if (std::ranges::any_of(program.steps, [](const Step& step) { return std::holds_alternative<MatmulStep>(step); }))
      cublaslt::start(gpu.context());
    for (size_t i = 0; i < program.faults.size(); ++i)
      loaded_.addresses[loaded_.places.first_fault + i] = gpu.fault_word(program.faults[i]);
    if (!program.constants.empty()) upload_constants();
  }

  ~CudaEngine() override {
    // The allocator knows only of the stream that loaded the constants.
    if (!constants_ || !is_used_on_other_streams_) return;
    Context previous = nullptr;
    driver().get_context.unchecked(&previous);
    driver().set_context.unchecked(loaded_.gpu.context());
    driver().synchronize_context.unchecked();
    driver().set_context.unchecked(previous);
  }

  void run(const Call& call) override {
    const ContextScope scope(loaded_.gpu.context());
    if (is_being_captured(call.stream)) {
      // The user's graph may outlive this program. All its other memory comes from the graph's own pool.
      if (constants_ && !is_in_users_graph_.exchange(true)) loaded_.gpu.keep(constants_);
      CudaWorkspace(loaded_, call.stream, false).run(call);
      return;
    }
    loaded_.gpu.raise_pending_fault();
    std::unique_ptr<CudaWorkspace> workspace =
        idle_.take([&](const CudaWorkspace& idle) { return idle.stream == call.stream; });
    if (!workspace) workspace = std::make_unique<CudaWorkspace>(loaded_, call.stream, loaded_.options.capture);
    if (call.stream != loaded_.options.stream) is_used_on_other_streams_ = true;
    workspace->run(call);
    idle_.give_back(std::move(workspace));
  }

 private:
  void upload_constants() {
    const Stream stream = loaded_.options.stream;
    require(!is_being_captured(stream),
            "fusee: a graph cannot be compiled inside a CUDA graph's capture. Call it once before the capture.");
    std::vector<std::byte> all;
    std::vector<size_t> offsets;
    for (const std::vector<std::byte>& constant : loaded_.program.constants) {
      offsets.push_back(all.size());
      all.insert(all.end(), constant.begin(), constant.end());
      all.resize(padded(std::ssize(all), arena_alignment));
    }
    constants_ = loaded_.options.allocate(all.size());
    for (size_t i = 0; i < offsets.size(); ++i)
      loaded_.addresses[loaded_.places.first_constant + i] = address_of(constants_.get()) + offsets[i];
    driver().upload(address_of(constants_.get()), all.data(), all.size(), stream);
    // From here on, any stream may read them.
    driver().synchronize_stream(stream);
  }

  Loaded loaded_;
  DeviceMemory constants_;
  std::atomic<bool> is_used_on_other_streams_ = false;
  std::atomic<bool> is_in_users_graph_ = false;
  WorkspacePool<CudaWorkspace> idle_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(Gpu& gpu, const Program& program, const LoadOptions& options) {
  return std::make_unique<CudaEngine>(gpu, program, options);
}

}  // namespace fusee::cuda
