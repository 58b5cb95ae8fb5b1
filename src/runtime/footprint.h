#pragma once

#include <span>

#include "runtime/program.h"

namespace fusee {

/// The bytes that one call works on.
struct Footprint {
  size_t inputs = 0;
  size_t outputs = 0;
  size_t constants = 0;
  /// All temporaries together, and the memory that they share.
  size_t temporaries = 0;
  size_t arena = 0;
  /// For each step, the temporaries that are in use or still to be read.
  std::vector<size_t> alive;
};

/// A module's sizes from data are taken as they were guessed.
Footprint footprint_of(const Program& program, std::span<const int64_t> given);

}  // namespace fusee
