#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

void emit_fft(Emitter& out);

}  // namespace fusee::kernel
