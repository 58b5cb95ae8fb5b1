#include "runtime/footprint.h"

#include <algorithm>

#include "runtime/call.h"
#include "runtime/module.h"
#include "runtime/places.h"

namespace fusee {

namespace {

void add_working_memory(const Program& program, std::span<const int64_t> sizes, Footprint& footprint) {
  footprint.arena += slot_offsets(program, sizes, 1).back();
  for (const std::vector<std::byte>& constant : program.constants) footprint.constants += constant.size();

  // For each temporary, the first step that has it and the one after the last.
  const size_t steps = program.steps.size();
  std::vector<std::pair<size_t, size_t>> lives(program.temporaries.size(), {steps, steps});
  for (size_t step = 0; step < steps; ++step)
    for (const BufferId& buffer : buffers_of(program.steps[step]))
      if (buffer.space == BufferId::Space::temporary)
        lives[buffer.index] = {std::min(lives[buffer.index].first, step), step + 1};
  const size_t first = footprint.alive.size();
  footprint.alive.resize(first + steps);
  for (size_t i = 0; i < lives.size(); ++i) {
    const size_t bytes = std::max<int64_t>(program.temporaries[i].bytes.evaluate(sizes), 0);
    footprint.temporaries += bytes;
    for (size_t step = lives[i].first; step < lives[i].second; ++step) footprint.alive[first + step] += bytes;
  }
}

}  // namespace

Footprint footprint_of(const Program& program, std::span<const int64_t> given) {
  std::vector<int64_t> sizes(given.begin(), given.end());
  if (program.module) std::ranges::copy(program.module->guesses, std::back_inserter(sizes));
  Footprint footprint;
  const std::vector<size_t> arguments = argument_bytes(program, sizes);
  for (size_t i = 0; i < arguments.size(); ++i)
    (i < program.inputs.size() ? footprint.inputs : footprint.outputs) += arguments[i];
  if (!program.module) add_working_memory(program, sizes, footprint);
  if (!program.module) return footprint;

  std::vector<std::vector<int64_t>> part_sizes(program.module->parts.size());
  for (const ModuleStep& step : program.module->steps)
    if (const auto* call = std::get_if<CallStep>(&step); call != nullptr && part_sizes[call->part].empty())
      for (const int id : call->sizes) part_sizes[call->part].push_back(sizes[id]);
  for (size_t part = 0; part < part_sizes.size(); ++part)
    add_working_memory(program.module->parts[part], part_sizes[part], footprint);
  return footprint;
}

}  // namespace fusee
