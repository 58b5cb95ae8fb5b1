#include "simulate.h"

#include <algorithm>
#include <deque>
#include <map>

#include "core/error.h"
#include "kernel/fusion/placement.h"
#include "launch.h"
#include "library_matmul.h"

namespace fusee::simulator {
namespace {

using Contents = Memory::Contents;
using Space = BufferId::Space;

class Simulation {
 public:
  Simulation(const Program& program, const Call& call) {
    for (const Input& input : program.inputs)
      attach(Space::input, "input", call.inputs[pointers_[Space::input].size()], input.bytes.evaluate(call.sizes),
             input.is_written ? Contents::given : Contents::settled);
    for (const auto& [buffer, type, strides] : program.outputs)
      attach(Space::output, "output", call.outputs[buffer.index],
             kernel::span_of(type.sizes, strides).evaluate(call.sizes) * byte_size(type.dtype), Contents::undefined);
    for (const std::vector<std::byte>& bytes : program.constants)
      attach(Space::constant, "constant", owned_.emplace_back(bytes).data(), std::ssize(bytes), Contents::settled);
    for (const Temporary& temporary : program.temporaries) {
      const int64_t bytes = temporary.bytes.evaluate(call.sizes);
      attach(Space::temporary, "temporary", owned_.emplace_back(bytes).data(), bytes, Contents::undefined);
    }
    faults.resize(program.faults.size());
    for (int32_t& fault : faults) attach(Space::fault, "fault", &fault, sizeof fault, Contents::given);
  }

  Pointer pointer_to(const BufferId& buffer) const { return pointers_.at(buffer.space).at(buffer.index); }

  Memory memory;
  std::vector<int32_t> faults;

 private:
  void attach(Space space, const char* name, void* bytes, int64_t size, Contents contents) {
    std::vector<Pointer>& pointers = pointers_[space];
    pointers.push_back(memory.attach(fmt::format("{} {}", name, pointers.size()),
                                     {static_cast<std::byte*>(bytes), static_cast<size_t>(std::max<int64_t>(size, 0))},
                                     contents));
  }

  std::map<Space, std::vector<Pointer>> pointers_;
  std::deque<std::vector<std::byte>> owned_;
};

}  // namespace

void simulate(const GpuSteps& steps, const GpuLimits& gpu, const Call& call) {
  const Program& program = steps.program;
  for (const Guard& guard : program.guards) {
    const int64_t value = guard.value.evaluate(call.sizes);
    require(guard.is_equality ? value == 0 : value >= 0, "the sizes break the guard on {}", guard.value.str());
  }
  Simulation simulation(program, call);
  for (const Step& any_step : program.steps) {
    if (const auto* matmul = std::get_if<MatmulStep>(&any_step)) {
      std::vector<Pointer> pointers;
      for (const BufferId& buffer : matmul->buffers) pointers.push_back(simulation.pointer_to(buffer));
      run_library_matmul(*matmul, call.sizes, pointers, simulation.memory);
      continue;
    }
    const auto* step = std::get_if<LaunchStep>(&any_step);
    require(step != nullptr, "the simulator runs only launches");
    Launch launch{.blocks = step->blocks.evaluate(call.sizes)};
    for (const BufferId& buffer : step->buffers) launch.pointers.push_back(simulation.pointer_to(buffer));
    for (const LaunchInteger& integer : step->integers) launch.integers.push_back(integer.evaluate(call.sizes));
    run_launch(steps.kernels.at(step->function), gpu, launch, simulation.memory);
  }
  for (size_t i = 0; i < program.faults.size(); ++i)
    require(simulation.faults[i] == 0, "a kernel reports a fault in {}", program.faults[i].origin);
}

}  // namespace fusee::simulator
