#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

void emit_segment_reduce(Emitter& out);

}  // namespace fusee::kernel
