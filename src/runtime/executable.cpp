#include "runtime/executable.h"

#include <algorithm>

#include "core/counters.h"
#include "core/error.h"
#include "runtime/loader.h"

namespace fusee {
namespace {

constexpr size_t cache_line = 64;

size_t whole_lines(int64_t bytes) { return (std::max<int64_t>(bytes, 1) + cache_line - 1) / cache_line * cache_line; }

[[noreturn]] void raise(const Fault& fault) {
  if (fault.kind == Fault::Kind::index_out_of_range)
    fail<IndexOutOfRange>("fusee: index out of range in {}", fault.origin);
  fail("fusee: ZeroDivisionError: integer division by zero in {}", fault.origin);
}

}  // namespace

/// The arena of one running call, and all else that follows from its sizes and thread count.
struct Executable::Workspace {
  std::vector<int64_t> sizes;
  int threads = 0;
  Pages arena;
  std::vector<size_t> slot_offsets;
  Scratch scratch;
  std::vector<void*> arguments;
  /// One for each step; that of a call-out is unused.
  std::vector<Launch> launches;

  void lay_out(const Program& program, const std::byte* code, const Call& call) {
    threads = 0;  // Not usable until the end, should the allocation fail.
    std::vector<size_t> slot_bytes(program.slot_count);
    for (const Temporary& temporary : program.temporaries)
      if (temporary.slot < program.slot_count)  // An empty one may be in no step, and so have no slot.
        slot_bytes[temporary.slot] =
            std::max(slot_bytes[temporary.slot], whole_lines(temporary.bytes.evaluate(call.sizes)));
    size_t total = 0;
    slot_offsets.clear();
    for (size_t bytes : slot_bytes) slot_offsets.push_back(std::exchange(total, total + bytes));

    scratch.bytes_per_thread = cache_line;
    launches.assign(program.steps.size(), {});
    size_t argument_count = 0;
    for (size_t position = 0; position < launches.size(); ++position) {
      const auto* step = std::get_if<KernelStep>(&program.steps[position]);
      if (step == nullptr) continue;
      const std::byte* entry = code + program.code.functions[step->function].offset;
      launches[position].function = reinterpret_cast<KernelFunction>(const_cast<std::byte*>(entry));
      launches[position].tasks = std::max<int64_t>(step->tasks.evaluate(call.sizes), 0);
      scratch.bytes_per_thread =
          std::max(scratch.bytes_per_thread, whole_lines(step->scratch_bytes.evaluate(call.sizes)));
      argument_count += step->buffers.size();
    }
    arguments.resize(argument_count);

    const size_t needed = total + scratch.bytes_per_thread * call.team.threads;
    if (arena.size() < needed) arena = Pages(needed);
    scratch.data = arena.data() + total;
    sizes.assign(call.sizes.begin(), call.sizes.end());
    threads = call.team.threads;
  }

  void* address(const Program& program, const Call& call, BufferId buffer) const {
    switch (buffer.space) {
      case BufferId::Space::input:
        return call.inputs[buffer.index];
      case BufferId::Space::output:
        return call.outputs[buffer.index];
      case BufferId::Space::constant:
        return const_cast<std::byte*>(program.constants[buffer.index].data());
      default:
        return arena.data() + slot_offsets[program.temporaries[buffer.index].slot];
    }
  }

  CallOut describe(const Program& program, const Call& call, const CallOutStep& step) const {
    const auto views = [&](const std::vector<BufferView>& planned) {
      std::vector<TensorView> result;
      result.reserve(planned.size());
      for (const BufferView& view : planned)
        result.push_back({static_cast<std::byte*>(address(program, call, view.buffer)), view.type.dtype,
                          evaluate(view.type.sizes, sizes), evaluate(view.strides, sizes)});
      return result;
    };
    return {step.id, views(step.operands), views(step.results), evaluate(step.integers, sizes)};
  }

  void run(const Program& program, const Call& call) {
    static std::atomic<double>& kernel_launches = counter("kernel_launches");
    void** argument = arguments.data();
    for (size_t position = 0; position < launches.size();) {
      if (const auto* step = std::get_if<CallOutStep>(&program.steps[position])) {
        call.call_out(describe(program, call, *step));
        ++position;
        continue;
      }
      const size_t first = position;
      for (; position < launches.size() && launches[position].function != nullptr; ++position) {
        launches[position].buffers = argument;
        for (BufferId buffer : std::get<KernelStep>(program.steps[position]).buffers)
          *argument++ = address(program, call, buffer);
      }
      kernel_launches += static_cast<double>(position - first);
      if (const auto fault =
              run_launches(std::span(launches).subspan(first, position - first), sizes.data(), scratch, call.team))
        raise(std::get<KernelStep>(program.steps[first + fault->launch]).faults.at(fault->fault));
    }
  }
};

std::vector<int64_t> evaluate(const Shape& shape, std::span<const int64_t> sizes) {
  std::vector<int64_t> values(shape.size());
  std::ranges::transform(shape, values.begin(), [&](const Sym& size) { return size.evaluate(sizes); });
  return values;
}

Executable::Executable(Program program) : program_(std::move(program)) {
  verify(program_);
  code_ = load_code(program_.code);
}

Executable::~Executable() {
  for (std::atomic<Workspace*>& place : idle_) delete place.load();
}

bool Executable::accepts(std::span<const int64_t> sizes) const {
  return std::ssize(sizes) == program_.size_count && std::ranges::all_of(program_.guards, [&](const Guard& guard) {
           const int64_t value = guard.value.evaluate(sizes);
           return guard.is_equality ? value == 0 : value >= 0;
         });
}

void Executable::run(const Call& call) const {
  require(accepts(call.sizes), "this program was not compiled for these sizes");
  require(std::ssize(call.inputs) == program_.input_count && call.outputs.size() == program_.outputs.size(),
          "this program takes {} inputs and {} outputs", program_.input_count, program_.outputs.size());
  require(call.team.threads >= 1, "a call needs at least one thread");
  std::unique_ptr<Workspace> workspace = take_workspace(call);
  workspace->run(program_, call);
  give_back(std::move(workspace));
}

std::unique_ptr<Executable::Workspace> Executable::take_workspace(const Call& call) const {
  std::unique_ptr<Workspace> workspace;
  for (size_t place = 0; place < idle_.size() && !workspace; ++place) workspace.reset(idle_[place].exchange(nullptr));
  if (!workspace) workspace = std::make_unique<Workspace>();
  if (workspace->threads != call.team.threads || !std::ranges::equal(workspace->sizes, call.sizes))
    workspace->lay_out(program_, code_.data(), call);
  return workspace;
}

void Executable::give_back(std::unique_ptr<Workspace> workspace) const {
  for (size_t place = 0; place < idle_.size() && workspace; ++place)
    workspace.reset(idle_[place].exchange(workspace.release()));
}

}  // namespace fusee
