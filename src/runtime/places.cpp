#include "runtime/places.h"

#include <algorithm>
#include <numeric>

namespace fusee {

Places::Places(const Program& program)
    : first_output(program.inputs.size()),
      first_constant(first_output + program.outputs.size()),
      first_slot(first_constant + program.constants.size()),
      first_fault(first_slot + program.slot_count),
      count(first_fault + program.faults.size()),
      program_(program) {}

size_t Places::of(BufferId buffer) const {
  switch (buffer.space) {
    case BufferId::Space::input:
      return buffer.index;
    case BufferId::Space::output:
      return first_output + buffer.index;
    case BufferId::Space::constant:
      return first_constant + buffer.index;
    case BufferId::Space::fault:
      return first_fault + buffer.index;
    default:
      return first_slot + program_.temporaries[buffer.index].slot;
  }
}

size_t padded(int64_t bytes, size_t alignment) {
  return (std::max<int64_t>(bytes, 1) + alignment - 1) / alignment * alignment;
}

std::vector<size_t> slot_offsets(const Program& program, std::span<const int64_t> sizes, size_t alignment) {
  std::vector<size_t> offsets(program.slot_count + 1);
  for (const Temporary& temporary : program.temporaries) {
    size_t& bytes = offsets[temporary.slot + 1];
    bytes = std::max(bytes, padded(temporary.bytes.evaluate(sizes), alignment));
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  return offsets;
}

}  // namespace fusee
