#pragma once

namespace fusee {

/// Lets primitives run on host tensors, by compiling each call. Later calls do nothing.
void register_cpu_key();

}  // namespace fusee
