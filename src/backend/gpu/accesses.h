#pragma once

#include "backend/gpu/statements.h"

namespace fusee::gpu {

/// Neighbouring elements in memory.
struct Access {
  /// GLOBAL or SHARED.
  std::string_view space;
  std::string pointer;
  DType dtype = DType::f32;
  int alignment = 1;
  bool never_changes = false;
  /// For each lane, whether it is active.
  Lanes mask;
};

/// These move up to 16 bytes at a time, as far as the alignment and the mask allow.
Lanes write_load(Statements& out, const Access& access);
void write_store(Statements& out, const Access& access, const Lanes& values);

}  // namespace fusee::gpu
