#pragma once

#include "compile/gpu/steps.h"
#include "runtime/executable.h"

namespace fusee::simulator {

/// Runs a program by interpreting its kernels, so that code for any GPU can be tested without one. It throws if a
/// kernel reports a fault, and at whatever a device would leave to chance:
/// - an access that is out of bounds or misaligned, or that reads what nothing wrote;
/// - accesses by two threads, one of them a write, with no barrier between, or to what a copy has yet to reach;
/// - a barrier or a warp's operation that only some threads reach;
/// - a block's exit while a peer may still use its memory;
/// - any access before `await_predecessor` to global memory that some step writes.
void simulate(const GpuSteps& steps, const GpuLimits& gpu, const Call& call);

}  // namespace fusee::simulator
