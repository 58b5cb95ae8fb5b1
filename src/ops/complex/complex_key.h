// The Complex key turns calls on complex tensors into calls on reals, so that no graph has a complex dtype.
//
// Most composites are right for complex numbers as they stand, since they only move elements, add and multiply. Those
// are listed by name, and run unchanged; the key then lowers each primitive that they call. The operators whose meaning
// differs have a kernel of their own for the key. Any other is unsupported.
#pragma once

#include "dispatch/registry.h"

namespace fusee {

/// The key's fallback.
Value lower_complex(const Operator& op, KeySet keys, Stack& arguments);

/// A primitive with a complex operand or result, as primitives on reals.
Tensor complex_primitive(Prim op, const Tensors& operands, Attributes attributes);

/// The operators that make, view and measure complex numbers. It comes after the operators that it gives kernels to.
void define_complex(Registry& ops);
/// The three transforms that `torch.fft` comes down to, and their frequencies.
void define_transforms(Registry& ops);

}  // namespace fusee
