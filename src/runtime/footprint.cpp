#include "runtime/footprint.h"

#include <algorithm>

#include "runtime/call.h"
#include "runtime/places.h"

namespace fusee {

Footprint footprint_of(const Program& program, std::span<const int64_t> sizes) {
  Footprint footprint{.arena = slot_offsets(program, sizes, 1).back()};
  const std::vector<size_t> arguments = argument_bytes(program, sizes);
  for (size_t i = 0; i < arguments.size(); ++i)
    (i < program.inputs.size() ? footprint.inputs : footprint.outputs) += arguments[i];
  for (const std::vector<std::byte>& constant : program.constants) footprint.constants += constant.size();

  // For each temporary, the first step that has it and the one after the last.
  const size_t steps = program.steps.size();
  std::vector<std::pair<size_t, size_t>> lives(program.temporaries.size(), {steps, steps});
  for (size_t step = 0; step < steps; ++step)
    for (const BufferId& buffer : buffers_of(program.steps[step]))
      if (buffer.space == BufferId::Space::temporary)
        lives[buffer.index] = {std::min(lives[buffer.index].first, step), step + 1};
  footprint.alive.resize(steps);
  for (size_t i = 0; i < lives.size(); ++i) {
    const size_t bytes = std::max<int64_t>(program.temporaries[i].bytes.evaluate(sizes), 0);
    footprint.temporaries += bytes;
    for (size_t step = lives[i].first; step < lives[i].second; ++step) footprint.alive[step] += bytes;
  }
  return footprint;
}

}  // namespace fusee
