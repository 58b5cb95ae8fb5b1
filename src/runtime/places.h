#pragma once

#include "runtime/program.h"

namespace fusee {

/// Numbers all the memory that steps can name, so that a call's addresses are one array: the inputs, outputs,
/// constants, slots of the arena and faults, in this order.
class Places {
 public:
  explicit Places(const Program& program);

  size_t of(BufferId buffer) const;

  const size_t first_output;
  const size_t first_constant;
  const size_t first_slot;
  const size_t first_fault;
  const size_t count;

 private:
  const Program& program_;
};

/// The least positive multiple of `alignment` that holds `bytes`.
size_t padded(int64_t bytes, size_t alignment);

/// Where each slot of the arena begins, and then where the last one ends.
std::vector<size_t> slot_offsets(const Program& program, std::span<const int64_t> sizes, size_t alignment);

}  // namespace fusee
