#if __has_include(<CL/cl.h>)

#include "runtime/opencl/engine.h"

#include <map>
#include <mutex>
#include <numeric>

#include "core/error.h"
#include "runtime/bound_launches.h"
#include "runtime/captures.h"
#include "runtime/places.h"
#include "runtime/workspace_pool.h"

namespace fusee::opencl {
namespace {

constexpr size_t alignment = 16;

struct Buffer {
  Buffer(const Context& context, size_t bytes, cl_mem_flags flags = CL_MEM_READ_WRITE, const void* host = nullptr)
      : bytes(bytes) {
    static std::atomic<uint64_t> made = 0;
    require(bytes <= context.largest_buffer,
            "fusee: the OpenCL device is out of memory: a tensor needs {} bytes, and it gives at most {} in one piece",
            bytes, context.largest_buffer);
    memory.reset(
        create("allocate memory", api().clCreateBuffer, context.handle, flags, bytes, const_cast<void*>(host)));
    serial = ++made;
  }

  size_t bytes;
  Owned<cl_mem> memory;
  /// What launches are bound to. A new buffer may get the handle of a released one, but kernels must still be told.
  uint64_t serial = 0;
};

using SharedBuffer = std::shared_ptr<const Buffer>;

SharedBuffer copy_of(const Context& context, const void* host, size_t bytes) {
  if (bytes == 0) return std::make_shared<Buffer>(context, alignment);
  return std::make_shared<Buffer>(context, bytes, CL_MEM_READ_WRITE | CL_MEM_COPY_HOST_PTR, host);
}

double seconds_of(const Owned<cl_event>& event) {
  if (!event) return 0;
  const auto nanoseconds_at = [&](cl_profiling_info moment) {
    cl_ulong time = 0;
    check(api().clGetEventProfilingInfo(event.get(), moment, sizeof time, &time, nullptr), "time a kernel");
    return time;
  };
  return 1e-9 *
         static_cast<double>(nanoseconds_at(CL_PROFILING_COMMAND_END) - nanoseconds_at(CL_PROFILING_COMMAND_START));
}

/// What all calls of a program share.
class Loaded {
 public:
  Loaded(const Context& context, Owned<cl_program> code, const Program& program, const LoadOptions& options)
      : context(context), code(std::move(code)), program(program), places(program), capture(options.capture) {
    for (const std::vector<std::byte>& constant : program.constants)
      constants.push_back(copy_of(context, constant.data(), constant.size()));
    frozen_.resize(places.first_constant);
    for (size_t input : options.frozen) frozen_[input].may_stay = !context.shares_memory && !is_written(input);
  }

  /// Of an input's or an output's place.
  bool is_written(size_t place) const { return place >= places.first_output || program.inputs[place].is_written; }

  /// Null unless the place is that of an input which stays on the device.
  SharedBuffer frozen(size_t place, const void* host, size_t bytes) {
    Frozen& input = frozen_[place];
    if (!input.may_stay || bytes == 0) return nullptr;
    const std::lock_guard lock(freezing_);
    if (!input.buffer || input.host != host || input.buffer->bytes != bytes) {
      input.buffer.reset();
      input.buffer = copy_of(context, host, bytes);
      input.host = host;
    }
    return input.buffer;
  }

  const Context& context;
  const Owned<cl_program> code;
  const Program& program;
  const Places places;
  const bool capture;
  std::vector<SharedBuffer> constants;

 private:
  struct Frozen {
    bool may_stay = false;
    const void* host = nullptr;
    SharedBuffer buffer;
  };

  std::mutex freezing_;
  std::vector<Frozen> frozen_;
};

struct Plan {
  Plan(std::span<const int64_t> sizes, const Loaded& loaded)
      : launches(loaded.program, sizes),
        bytes(argument_bytes(loaded.program, sizes)),
        slots(slot_offsets(loaded.program, sizes, alignment)) {
    for (const Segment& segment : launches.segments)
      for (const BoundLaunch& launch : segment.launches)
        kernels.emplace_back(create("find a kernel", api().clCreateKernel, loaded.code.get(),
                                    loaded.program.device_functions[launch.step->function].name.c_str()));
  }

  bool resize(std::span<const int64_t> sizes, const Loaded& loaded) {
    if (!launches.resize(loaded.program, sizes)) return false;
    bytes = argument_bytes(loaded.program, sizes);
    slots = slot_offsets(loaded.program, sizes, alignment);
    return true;
  }

  BoundLaunches launches;
  std::vector<size_t> bytes;
  std::vector<size_t> slots;
  /// One for each launch, so that it keeps that launch's arguments.
  std::vector<Owned<cl_kernel>> kernels;
};

/// What one running call has to itself.
class Workspace {
 public:
  explicit Workspace(Loaded& loaded)
      : loaded_(loaded),
        places_(loaded.places),
        captures_(loaded.capture),
        buffers_(places_.count),
        own_(places_.first_fault),
        faults_(loaded.program.faults.size()) {
    std::ranges::copy(loaded.constants, buffers_.data() + places_.first_constant);
    for (size_t i = 0; i < faults_.size(); ++i)
      buffers_[places_.first_fault + i] = copy_of(loaded.context, &faults_[i], sizeof faults_[i]);
  }

  /// After an error the workspace is of no further use.
  void run(const Call& call) {
    queue_ = call.step_seconds.empty() ? loaded_.context.queue : loaded_.context.timing_queue;
    try {
      run_steps(call);
    } catch (...) {
      // The caller is about to free memory that queued commands use.
      api().clFinish(queue_);
      throw;
    }
  }

 private:
  void run_steps(const Call& call) {
    Plan& plan = captures_.plan_for(call, loaded_);
    std::vector<void*> hosts(call.inputs.begin(), call.inputs.end());
    hosts.insert(hosts.end(), call.outputs.begin(), call.outputs.end());
    place_arguments(hosts, plan.bytes);
    for (size_t slot = 0; slot + 1 < plan.slots.size(); ++slot)
      use_own(places_.first_slot + slot, plan.slots[slot + 1] - plan.slots[slot]);
    std::vector<uint64_t> serials;
    for (const SharedBuffer& buffer : buffers_) serials.push_back(buffer->serial);
    plan.launches.bind(serials);

    auto kernel = plan.kernels.begin();
    std::vector<Owned<cl_event>> events(call.step_seconds.size());
    for (Segment& segment : plan.launches.segments) {
      if (segment.step != nullptr) call_out(std::get<CallOutStep>(*segment.step), call);
      for (BoundLaunch& launch : segment.launches) {
        cl_event event = nullptr;
        if (loaded_.context.needs_bundle(*launch.step)) {
          enqueue_with_bundle(launch, plan, (kernel++)->get(), events.empty() ? nullptr : &event);
        } else {
          set_arguments(launch, kernel->get());
          enqueue(launch, (kernel++)->get(), events.empty() ? nullptr : &event);
        }
        if (event != nullptr) events[launch.position].reset(event);
      }
    }
    for (size_t place = 0; place < hosts.size(); ++place)
      if (loaded_.is_written(place)) download(place, hosts[place], plan.bytes[place]);
    finish();
    std::ranges::transform(events, call.step_seconds.begin(), seconds_of);
    // A driver may pin or copy the memory that a buffer wraps, so none outlives the call: the next sees any change.
    std::fill_n(buffers_.begin(), hosts.size(), nullptr);
  }

  void use_own(size_t place, size_t bytes) {
    if (!own_[place] || own_[place]->bytes < bytes) {
      buffers_[place] = own_[place] = nullptr;
      own_[place] = std::make_shared<Buffer>(loaded_.context, padded(static_cast<int64_t>(bytes), alignment));
    }
    buffers_[place] = own_[place];
  }

  void place_arguments(const std::vector<void*>& hosts, const std::vector<size_t>& bytes) {
    const auto start = [&](size_t place) { return reinterpret_cast<uintptr_t>(hosts[place]); };
    std::vector<size_t> order(hosts.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, start);
    // OpenCL leaves buffers that wrap the same memory undefined, so only the first of overlapping inputs is wrapped.
    uintptr_t wrapped_end = 0;
    for (size_t place : order) {
      if (loaded_.context.shares_memory && bytes[place] > 0 && start(place) % alignment == 0 &&
          start(place) >= wrapped_end) {
        const cl_mem_flags access = loaded_.is_written(place) ? CL_MEM_READ_WRITE : CL_MEM_READ_ONLY;
        buffers_[place] =
            std::make_shared<Buffer>(loaded_.context, bytes[place], access | CL_MEM_USE_HOST_PTR, hosts[place]);
        wrapped_end = start(place) + bytes[place];
        continue;
      }
      buffers_[place] = loaded_.frozen(place, hosts[place], bytes[place]);
      if (buffers_[place]) continue;
      use_own(place, bytes[place]);
      if (place < places_.first_output) upload(place, hosts[place], bytes[place]);
    }
  }

  void set_arguments(BoundLaunch& launch, cl_kernel kernel) const {
    if (!std::exchange(launch.is_stale, false)) return;
    const std::vector<BufferId>& buffers = launch.step->buffers;
    for (cl_uint i = 0; i < launch.arguments.size(); ++i) {
      cl_mem memory = i < buffers.size() ? buffers_[places_.of(buffers[i])]->memory.get() : nullptr;
      check(memory != nullptr ? api().clSetKernelArg(kernel, i, sizeof(cl_mem), &memory)
                              : api().clSetKernelArg(kernel, i, sizeof(cl_long), &launch.arguments[i]),
            "pass a kernel its arguments");
    }
  }

  /// What this call uses of a place's buffer, which an earlier call may have made larger.
  size_t bytes_in_use(size_t place, const Plan& plan) const {
    if (place < places_.first_constant) return plan.bytes[place];
    if (place < places_.first_slot || place >= places_.first_fault) return buffers_[place]->bytes;
    return plan.slots[place - places_.first_slot + 1] - plan.slots[place - places_.first_slot];
  }

  /// As opencl_bundle.h describes. A buffer that the kernel takes twice has one copy, since it may write in place.
  void enqueue_with_bundle(const BoundLaunch& launch, const Plan& plan, cl_kernel kernel, cl_event* event) {
    static std::atomic<double>& bundled_launches = counter("bundled_launches");
    std::vector<uint64_t> table = launch.arguments;
    const size_t table_bytes = table.size() * sizeof table[0];
    size_t end = padded(static_cast<int64_t>(table_bytes), alignment);
    std::map<size_t, size_t> offsets;
    for (size_t i = 0; i < launch.step->buffers.size(); ++i) {
      const auto [entry, is_new] = offsets.try_emplace(places_.of(launch.step->buffers[i]), end);
      if (is_new) end += padded(static_cast<int64_t>(bytes_in_use(entry->first, plan)), alignment);
      table[i] = entry->second;
    }
    if (!bundle_ || bundle_->bytes < end) bundle_.emplace(loaded_.context, end);
    cl_mem bundle = bundle_->memory.get();
    const auto copy = [&](cl_mem from, size_t from_offset, cl_mem to, size_t to_offset, size_t bytes) {
      if (bytes == 0) return;
      check(api().clEnqueueCopyBuffer(queue_, from, to, from_offset, to_offset, bytes, 0, nullptr, nullptr),
            "copy a kernel's arguments");
    };
    check(api().clEnqueueWriteBuffer(queue_, bundle, CL_TRUE, 0, table_bytes, table.data(), 0, nullptr, nullptr),
          "copy to the device");
    for (const auto& [place, offset] : offsets)
      copy(buffers_[place]->memory.get(), 0, bundle, offset, bytes_in_use(place, plan));
    check(api().clSetKernelArg(kernel, 0, sizeof(cl_mem), &bundle), "pass a kernel its arguments");
    enqueue(launch, kernel, event);
    for (const auto& [place, offset] : offsets)
      if (place < places_.first_constant ? loaded_.is_written(place) : place >= places_.first_slot)
        copy(bundle, offset, buffers_[place]->memory.get(), 0, bytes_in_use(place, plan));
    bundled_launches += 1;
  }

  void enqueue(const BoundLaunch& launch, cl_kernel kernel, cl_event* event) {
    static std::atomic<double>& kernel_launches = counter("kernel_launches");
    const size_t threads = loaded_.program.device_functions[launch.step->function].threads;
    const size_t all_threads = threads * launch.blocks;
    check(api().clEnqueueNDRangeKernel(queue_, kernel, 1, nullptr, &all_threads, &threads, 0, nullptr, event),
          "start a kernel");
    kernel_launches += 1;
  }

  void call_out(const CallOutStep& step, const Call& call) {
    // The host works on copies, which do not last until a later step. So a transfer is waited for at its start.
    if (step.phase == Phase::wait) return;
    CallOut views = describe(step, call.sizes, [&](BufferId buffer) {
      const bool is_on_host = buffer.space == BufferId::Space::input && !loaded_.is_written(buffer.index);
      return is_on_host ? call.inputs[buffer.index] : nullptr;
    });
    copies_.clear();
    for (size_t i = 0; i < step.operands.size(); ++i) {
      TensorView& view = views.operands[i];
      if (view.data != nullptr) continue;
      view.data = copies_.emplace_back(view.bytes()).data();
      download(places_.of(step.operands[i].buffer), view.data, view.bytes());
    }
    for (TensorView& view : views.results) view.data = copies_.emplace_back(view.bytes()).data();
    finish();
    call.call_out(views);
    if (std::exchange(views.phase, Phase::wait) == Phase::start) call.call_out(views);
    for (size_t i = 0; i < step.results.size(); ++i)
      upload(places_.of(step.results[i].buffer), views.results[i].data, views.results[i].bytes(), CL_TRUE);
  }

  void upload(size_t place, const void* host, size_t bytes, cl_bool waits = CL_FALSE) const {
    if (bytes == 0) return;
    check(api().clEnqueueWriteBuffer(queue_, buffers_[place]->memory.get(), waits, 0, bytes, host, 0, nullptr, nullptr),
          "copy to the device");
  }

  /// For a buffer that wraps `host`, this only brings the memory up to date.
  void download(size_t place, void* host, size_t bytes) const {
    if (bytes == 0) return;
    check(
        api().clEnqueueReadBuffer(queue_, buffers_[place]->memory.get(), CL_FALSE, 0, bytes, host, 0, nullptr, nullptr),
        "copy from the device");
  }

  void finish() {
    for (size_t i = 0; i < faults_.size(); ++i) download(places_.first_fault + i, &faults_[i], sizeof faults_[i]);
    check(api().clFinish(queue_), "run the kernels");
    for (size_t i = 0; i < faults_.size(); ++i)
      if (faults_[i] != 0) raise(loaded_.program.faults[i]);
  }

  Loaded& loaded_;
  const Places& places_;
  cl_command_queue queue_ = nullptr;
  Captures<Plan> captures_;
  /// For each place: what this call uses, and the device memory that is kept from call to call.
  std::vector<SharedBuffer> buffers_;
  std::vector<SharedBuffer> own_;
  std::optional<Buffer> bundle_;
  std::vector<int32_t> faults_;
  /// The host's copies of a call-out's tensors.
  std::vector<std::vector<std::byte>> copies_;
};

class OpenClEngine final : public Engine {
 public:
  OpenClEngine(const Context& context, Owned<cl_program> code, const Program& program, const LoadOptions& options)
      : loaded_(context, std::move(code), program, options) {}

  void run(const Call& call) override {
    require_own_process();
    std::unique_ptr<Workspace> workspace = idle_.take();
    if (!workspace) workspace = std::make_unique<Workspace>(loaded_);
    workspace->run(call);
    idle_.give_back(std::move(workspace));
  }

 private:
  Loaded loaded_;
  WorkspacePool<Workspace> idle_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(const Context& context, Owned<cl_program> code, const Program& program,
                                    const LoadOptions& options) {
  return std::make_unique<OpenClEngine>(context, std::move(code), program, options);
}

}  // namespace fusee::opencl

#endif
