#include "runtime/program.h"

#include "core/error.h"

namespace fusee {
namespace {

int64_t count_in(const Program& program, BufferId::Space space) {
  switch (space) {
    case BufferId::Space::input:
      return program.input_count;
    case BufferId::Space::output:
      return std::ssize(program.outputs);
    case BufferId::Space::constant:
      return std::ssize(program.constants);
    default:
      return std::ssize(program.temporaries);
  }
}

}  // namespace

std::vector<BufferId> buffers_of(const Step& step) {
  if (const auto* kernel = std::get_if<KernelStep>(&step)) return kernel->buffers;
  const auto& call = std::get<CallOutStep>(step);
  std::vector<BufferId> buffers;
  for (const auto* views : {&call.operands, &call.results})
    for (const BufferView& view : *views) buffers.push_back(view.buffer);
  return buffers;
}

void verify(const Program& program) {
  // Replays the steps: a temporary takes its slot at its first use, and must still hold it at every later one.
  std::vector<int> holder(program.slot_count, -1);
  std::vector<bool> seen(program.temporaries.size());
  for (size_t position = 0; position < program.steps.size(); ++position) {
    const Step& step = program.steps[position];
    if (const auto* kernel = std::get_if<KernelStep>(&step))
      require(kernel->function >= 0 && kernel->function < std::ssize(program.code.functions), "step {} has no code",
              position);
    std::vector<int> used;
    for (const BufferId& buffer : buffers_of(step)) {
      require(buffer.index >= 0 && buffer.index < count_in(program, buffer.space), "step {} names a missing buffer",
              position);
      if (buffer.space != BufferId::Space::temporary) continue;
      const int slot = program.temporaries[buffer.index].slot;
      require(slot >= 0 && slot < program.slot_count, "temporary {} has no slot", buffer.index);
      if (!seen[buffer.index]) holder[slot] = buffer.index;
      seen[buffer.index] = true;
      used.push_back(buffer.index);
    }
    for (int temporary : used) {
      const int other = holder[program.temporaries[temporary].slot];
      require(other == temporary, "the memory plan overlaps temporaries {} and {} at step {}", temporary, other,
              position);
    }
  }
}

}  // namespace fusee
