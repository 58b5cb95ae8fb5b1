#include "runtime/module_runner.h"

#include <algorithm>

#include "core/counters.h"
#include "core/interrupts.h"
#include "core/join.h"
#include "runtime/places.h"

namespace fusee {
namespace {

using Space = BufferId::Space;
using Steps = std::span<const ModuleStep>;

/// More than any machine holds, and few enough that no offset or count of tasks overflows.
constexpr int64_t most_elements = int64_t{1} << 40;

/// So many iterations of a loop make the cost of waking a team negligible.
constexpr int64_t most_runs_per_call = 32;

std::atomic<double>& tokens = counter("tokens");
std::atomic<double>& tokens_skipped = counter("tokens_skipped");

/// A tensor between two parts.
struct Buffer {
  std::byte* data = nullptr;
  size_t bytes = 0;
  /// Whether it stands for a row of another buffer, and so must stay where it is.
  bool is_row = false;
  Pages small;
  BlockPool::Lease on_host;
  DeviceMemory on_device;
};

int64_t checked_elements(const Shape& shape, std::span<const int64_t> sizes, int64_t times = 1) {
  int64_t elements = times;
  bool is_too_large = false;
  for (const Sym& size : shape) {
    const int64_t length = size.evaluate(sizes);
    require(length >= 0, "fusee: the data give a tensor the negative size {}.", length);
    is_too_large |= __builtin_mul_overflow(elements, length, &elements) || elements > most_elements;
  }
  if (is_too_large)
    fail("fusee: the data ask for a tensor of shape [{}{}], which no memory could hold.",
         times > 1 ? fmt::format("{}, ", times) : "",
         join(evaluate(shape, sizes), [](int64_t size) { return std::to_string(size); }));
  return elements;
}

size_t bytes_of(const Type& type, std::span<const int64_t> sizes, int64_t times = 1) {
  return checked_elements(type.sizes, sizes, times) * byte_size(type.dtype);
}

/// An operand of a call-out has eager's strides, which may leave gaps.
size_t extent_of(const BufferView& view, std::span<const int64_t> sizes) {
  const size_t dense = bytes_of(view.type, sizes);
  int64_t last = 0;
  for (int dim = 0; dim < view.type.rank(); ++dim)
    last += (view.type.sizes[dim].evaluate(sizes) - 1) * view.strides[dim].evaluate(sizes);
  return dense == 0 ? 0 : std::max<size_t>(dense, (last + 1) * byte_size(view.type.dtype));
}

}  // namespace

/// What one running call has to itself.
struct ModuleRunner::Frame {
  std::vector<int64_t> sizes;
  std::vector<bool> is_read;
  std::vector<Buffer> temporaries;
  /// Of the part that is running.
  std::vector<int64_t> part_sizes;
  std::vector<void*> inputs;
  std::vector<void*> outputs;
  std::vector<int64_t> numbers;
};

class ModuleRunner::Run {
 public:
  Run(ModuleRunner& runner, const Call& call, RunPart run_part)
      : runner_(runner),
        module_(*runner.program_.module),
        call_(call),
        part_call_(call),
        run_part_(run_part),
        frame_(runner.idle_.take()) {
    if (!frame_) frame_ = std::make_unique<Frame>();
    frame_->sizes.assign(call.sizes.begin(), call.sizes.end());
    frame_->sizes.resize(call.sizes.size() + module_.guesses.size());
    frame_->is_read.assign(frame_->sizes.size(), false);
    frame_->temporaries.resize(module_.temporary_count);
  }
  Run(const Run&) = delete;

  ~Run() {
    for (Buffer& buffer : frame_->temporaries) buffer = {.small = std::move(buffer.small)};
    runner_.idle_.give_back(std::move(frame_));
  }

  /// Returns false if a step has left the loop whose body these are.
  bool run(Steps steps) {
    for (size_t position = 0; position < steps.size();) {
      const ModuleStep& step = steps[position++];
      if (const auto* call = std::get_if<CallStep>(&step)) {
        call_part(*call, &step == &module_.steps.back());
      } else if (const auto* check = std::get_if<CheckStep>(&step)) {
        if (!holds(check->margin)) fail_check(*check);
      } else if (const auto* branch = std::get_if<BranchStep>(&step)) {
        run(holds(branch->margin) ? steps.subspan(position, branch->true_steps)
                                  : steps.subspan(position + branch->true_steps, branch->false_steps));
        position += branch->true_steps + branch->false_steps;
      } else if (const auto* loop = std::get_if<LoopStep>(&step)) {
        repeat(*loop, steps.subspan(position, loop->body_steps));
        position += loop->body_steps;
      } else if (!holds(std::get<ExitStep>(step).margin)) {
        return false;
      }
    }
    return true;
  }

  void count_tokens() const {
    for (const auto& [padded, packed] : module_.packed_batches) {
      tokens += static_cast<double>(padded.evaluate(frame_->sizes));
      tokens_skipped += static_cast<double>(padded.evaluate(frame_->sizes) - packed.evaluate(frame_->sizes));
    }
  }

 private:
  bool holds(const Sym& margin) const { return margin.evaluate(frame_->sizes) >= 0; }

  [[noreturn]] void fail_check(const CheckStep& check) const {
    if (!check.problem.empty()) fail("fusee: {}, in {}", check.problem, check.origin);
    std::vector<std::optional<int64_t>> numbers;
    for (size_t id = call_.sizes.size(); id < frame_->sizes.size(); ++id)
      numbers.push_back(frame_->is_read[id] ? std::optional(frame_->sizes[id]) : std::nullopt);
    const std::string condition =
        check.margin.str([&](const Atom& size) { return fmt::format("({})", frame_->sizes[size.id]); });
    throw CheckFailed(fmt::format("fusee: the data give a size or an index that {} cannot take: it needs {} >= 0.",
                                  check.origin, condition),
                      std::move(numbers));
  }

  void allocate(Buffer& buffer, size_t bytes) {
    if (buffer.is_row) return require(bytes <= buffer.bytes, "fusee: a part's result does not fit its row.");
    if (buffer.data != nullptr && bytes == buffer.bytes) return;
    buffer = {.bytes = bytes, .small = std::move(buffer.small)};
    const size_t room = padded(static_cast<int64_t>(bytes), 64);
    if (runner_.program_.device == DeviceKind::cuda) {
      buffer.on_device = runner_.options_.allocate(room);
      buffer.data = static_cast<std::byte*>(buffer.on_device.get());
    } else {
      buffer.on_host = runner_.large_memory_.lease(room, buffer.small);
      buffer.data = buffer.on_host.data();
    }
  }

  void* address_of(BufferId buffer) const {
    return buffer.space == Space::input ? call_.inputs[buffer.index] : frame_->temporaries[buffer.index].data;
  }

  void* address_of_input(BufferId buffer, const Input& input) const {
    require(buffer.space == Space::input || input.bytes == 0 ||
                bytes_of(input.type, frame_->part_sizes) <= frame_->temporaries[buffer.index].bytes,
            "fusee: a part reads more than the part before it gave.");
    return address_of(buffer);
  }

  void place_outputs(const CallStep& step, const Program& part, bool is_last) {
    std::vector<void*>& outputs = frame_->outputs;
    outputs.clear();
    if (is_last) {
      const std::span given = call_.allocate_outputs ? call_.allocate_outputs(frame_->sizes) : call_.outputs;
      require(given.size() == step.outputs.size(), "this program has {} outputs", step.outputs.size());
      outputs.assign(given.begin(), given.end());
    }
    for (size_t i = outputs.size(); i < step.outputs.size(); ++i) {
      Buffer& buffer = frame_->temporaries[step.outputs[i].index];
      allocate(buffer, extent_of(part.outputs[i], frame_->part_sizes));
      outputs.push_back(buffer.data);
    }
    frame_->numbers.resize(step.reads.size());
    if (!step.reads.empty()) outputs.push_back(frame_->numbers.data());
  }

  void call_part(const CallStep& step, bool is_last) {
    Frame& frame = *frame_;
    const Program& part = module_.parts[step.part];
    for (const Shape& shape : step.shapes_from_data) checked_elements(shape, frame.sizes);
    frame.part_sizes.clear();
    for (const int id : step.sizes) frame.part_sizes.push_back(frame.sizes[id]);
    if (!all_hold(part.guards, frame.part_sizes)) fail_check({-1, "a kernel on this device"});
    frame.inputs.clear();
    for (size_t i = 0; i < step.inputs.size(); ++i)
      frame.inputs.push_back(address_of_input(step.inputs[i], part.inputs[i]));
    place_outputs(step, part, is_last);
    part_call_.sizes = frame.part_sizes;
    part_call_.inputs = frame.inputs;
    part_call_.outputs = frame.outputs;
    run_part_(step, part_call_);
    for (size_t i = 0; i < step.reads.size(); ++i) {
      frame.sizes[step.reads[i]] = frame.numbers[i];
      frame.is_read[step.reads[i]] = true;
    }
  }

  /// The body's only step, if a CPU can run it for several iterations in one call.
  const CallStep* batchable_call(Steps body) const {
    const auto* step = body.size() == 1 ? std::get_if<CallStep>(body.data()) : nullptr;
    if (step == nullptr || !step->reads.empty() || !runner_.batches_iterations_ || !call_.step_seconds.empty() ||
        call_.task_profile != nullptr)
      return nullptr;
    const auto is_kernel = [](const Step& it) { return std::holds_alternative<KernelStep>(it); };
    return std::ranges::all_of(module_.parts[step->part].steps, is_kernel) ? step : nullptr;
  }

  void repeat(const LoopStep& loop, Steps body) {
    std::vector<Buffer>& temporaries = frame_->temporaries;
    const int64_t count = std::max<int64_t>(loop.count.evaluate(frame_->sizes), 0);
    for (const LoopStep::Rows& rows : loop.stacks)
      allocate(temporaries[rows.whole], bytes_of(rows.row_type, frame_->sizes, count));
    std::vector<const LoopStep::Rows*> all_rows;
    for (const auto* some : {&loop.elements, &loop.stacks})
      for (const LoopStep::Rows& rows : *some) {
        Buffer& row = temporaries[all_rows.emplace_back(&rows)->row];
        row = {.bytes = bytes_of(rows.row_type, frame_->sizes), .is_row = true, .small = std::move(row.small)};
        require(bytes_of(rows.row_type, frame_->sizes, count) <= temporaries[rows.whole].bytes,
                "fusee: a loop goes through more rows than there are.");
      }
    const auto go_to = [&](int64_t iteration) {
      const int64_t position = loop.reverses ? count - 1 - iteration : iteration;
      for (const LoopStep::Rows* rows : all_rows)
        temporaries[rows->row].data = temporaries[rows->whole].data + position * temporaries[rows->row].bytes;
    };
    const auto carry = [&] {
      for (const auto [current, next] : loop.carries) std::swap(temporaries[current], temporaries[next]);
    };
    const CallStep* batched = count > 2 ? batchable_call(body) : nullptr;
    for (int64_t iteration = 0; iteration < count; poll_interrupts()) {
      // After two iterations, both buffers of each carried tensor have been allocated and checked.
      if (batched == nullptr || iteration < 2) {
        go_to(iteration++);
        if (!run(body)) break;
        carry();
        continue;
      }
      Call call = part_call_;
      call.runs = std::min(count - iteration, most_runs_per_call);
      frame_->inputs.clear();
      frame_->outputs.clear();
      for (int64_t run = 0; run < call.runs; ++run) {
        go_to(iteration++);
        for (const BufferId buffer : batched->inputs) frame_->inputs.push_back(address_of(buffer));
        for (const BufferId buffer : batched->outputs) frame_->outputs.push_back(address_of(buffer));
        carry();
      }
      call.inputs = frame_->inputs;
      call.outputs = frame_->outputs;
      run_part_(*batched, call);
    }
    for (const LoopStep::Rows* rows : all_rows) temporaries[rows->row] = {.small = temporaries[rows->row].small};
  }

  ModuleRunner& runner_;
  const Module& module_;
  const Call& call_;
  Call part_call_;
  RunPart run_part_;
  std::unique_ptr<Frame> frame_;
};

ModuleRunner::ModuleRunner(const Program& program, const LoadOptions& options, bool batches_iterations)
    : program_(program), options_(options), batches_iterations_(batches_iterations) {}
ModuleRunner::~ModuleRunner() = default;

void ModuleRunner::run(const Call& call, RunPart run_part) {
  Run run(*this, call, run_part);
  run.run(program_.module->steps);
  run.count_tokens();
}

}  // namespace fusee
