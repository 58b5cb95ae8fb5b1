#pragma once

#include "dispatch/value.h"

namespace fusee {

/// Applies `body` to each of the `count` rows of `batches`, and stacks what it gives, as `torch.vmap` does. A body
/// with control flow or custom kernels runs as a loop. Any other becomes operations on the whole batch.
Tensors map_rows(const Sym& count, const Tensors& batches, FunctionRef<Tensors(const Tensors& rows)> body);

}  // namespace fusee
