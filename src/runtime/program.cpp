#include "runtime/program.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "runtime/module.h"

namespace fusee {
namespace {

int64_t count_in(const Program& program, BufferId::Space space) {
  switch (space) {
    case BufferId::Space::input:
      return std::ssize(program.inputs);
    case BufferId::Space::output:
      return std::ssize(program.outputs);
    case BufferId::Space::constant:
      return std::ssize(program.constants);
    case BufferId::Space::fault:
      return std::ssize(program.faults);
    default:
      return std::ssize(program.temporaries);
  }
}

bool suits(const Step& step, DeviceKind device) {
  if (std::holds_alternative<KernelStep>(step)) return device == DeviceKind::cpu;
  if (std::holds_alternative<LaunchStep>(step)) return device != DeviceKind::cpu;
  return std::holds_alternative<CallOutStep>(step) || device == DeviceKind::cuda;
}

bool has_code(const Step& step, const Program& program) {
  if (const auto* kernel = std::get_if<KernelStep>(&step))
    return kernel->function >= 0 && kernel->function < std::ssize(program.code.functions);
  if (const auto* launch = std::get_if<LaunchStep>(&step))
    return launch->function >= 0 && launch->function < std::ssize(program.device_functions) &&
           program.device_functions[launch->function].threads > 0;
  if (const auto* matmul = std::get_if<MatmulStep>(&step))
    return matmul->scale_count <= MatmulStep::most_scales &&
           matmul->buffers.size() > MatmulStep::workspace_buffer + size_t{matmul->scale_count};
  return true;
}

void verify_transfers(const Program& program) {
  std::map<int, std::vector<BufferId>> in_flight;
  for (size_t position = 0; position < program.steps.size(); ++position) {
    const auto* call = std::get_if<CallOutStep>(&program.steps[position]);
    const Phase phase = call != nullptr ? call->phase : Phase::whole;
    if (phase == Phase::whole && in_flight.empty()) continue;
    const std::vector<BufferId> buffers = buffers_of(program.steps[position]);
    if (phase == Phase::wait) {
      const auto started = in_flight.extract(call->id);
      require(started && started.mapped() == buffers, "step {} waits for a transfer that has not started", position);
    }
    for (const auto& [id, held] : in_flight)
      require(std::ranges::find_first_of(held, buffers) == held.end(), "step {} uses a buffer that is in flight",
              position);
    if (phase == Phase::start)
      require(in_flight.emplace(call->id, buffers).second, "step {} starts a transfer again", position);
  }
  require(in_flight.empty(), "a transfer is never waited for");
}

}  // namespace

std::vector<BufferId> buffers_of(const Step& step) {
  if (const auto* kernel = std::get_if<KernelStep>(&step)) return kernel->buffers;
  if (const auto* launch = std::get_if<LaunchStep>(&step)) return launch->buffers;
  if (const auto* matmul = std::get_if<MatmulStep>(&step)) return matmul->buffers;
  const auto& call = std::get<CallOutStep>(step);
  std::vector<BufferId> buffers;
  for (const auto* views : {&call.operands, &call.results})
    for (const BufferView& view : *views) buffers.push_back(view.buffer);
  return buffers;
}

void verify(const Program& program) {
  const size_t code_size = program.code.bytes.size();
  for (const Code::Symbol& function : program.code.functions)
    require(function.offset < code_size, "a function lies outside the code");
  for (const Code::Symbol& import : program.code.imports)
    require(import.offset < code_size && code_size - import.offset >= sizeof(void*), "an import lies outside the code");
  for (const Input& input : program.inputs)
    require(input.strides.size() == input.type.sizes.size(), "an input lacks strides");
  for (const BufferView& output : program.outputs)
    require(output.strides.size() == output.type.sizes.size(), "an output lacks strides");
  require(program.slot_count >= 0 && program.slot_count <= std::ssize(program.temporaries),
          "the arena has more slots than temporaries");
  for (size_t index = 0; index < program.temporaries.size(); ++index) {
    const int slot = program.temporaries[index].slot;
    require(slot >= 0 && slot < program.slot_count, "temporary {} has no slot", index);
  }
  if (program.module) return verify_module(program);
  verify_transfers(program);
  // Replays the steps: a temporary takes its slot at its first use, and must still hold it at every later one.
  std::vector<int> holder(program.slot_count, -1);
  std::vector<bool> seen(program.temporaries.size());
  for (size_t position = 0; position < program.steps.size(); ++position) {
    const Step& step = program.steps[position];
    require(suits(step, program.device), "step {} is for another kind of device", position);
    require(has_code(step, program), "step {} has no code", position);
    std::vector<int> used;
    for (const BufferId& buffer : buffers_of(step)) {
      require(buffer.index >= 0 && buffer.index < count_in(program, buffer.space), "step {} names a missing buffer",
              position);
      if (buffer.space != BufferId::Space::temporary) continue;
      const int slot = program.temporaries[buffer.index].slot;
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
