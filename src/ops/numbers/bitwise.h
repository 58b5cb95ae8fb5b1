// Python's bitwise operators on sizes, as arithmetic that a `Sym` can hold. They need a TraceScope.
#pragma once

#include "core/sym.h"

namespace fusee {

/// With a constant mask it needs no guard. Otherwise it guards that both operands are in [0, 2^31), or else fixes one.
Sym bitwise_and(const Sym& a, const Sym& b);
inline Sym bitwise_or(const Sym& a, const Sym& b) { return a + b - bitwise_and(a, b); }
inline Sym bitwise_xor(const Sym& a, const Sym& b) { return a + b - 2 * bitwise_and(a, b); }

}  // namespace fusee
