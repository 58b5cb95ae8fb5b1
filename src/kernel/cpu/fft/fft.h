#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

void emit_fft(Emitter& out);
/// What `emit_fft` hands over to for rows that are long or few, if `can_spread` holds.
void emit_spread_fft(Emitter& out, bool is_interleaved);

}  // namespace fusee::kernel
