// Rounds a size times a fraction, as in `int(n * 0.7)`, exactly as Python's floats do, for all values of the size.
#pragma once

#include "core/sym.h"

namespace fusee {

/// The float `size * factor`, or `size / factor`.
struct ScaledSize {
  Sym size;
  double factor;
  bool divides = false;
};

enum class Rounding : uint8_t { down, up, nearest_even };

/// Needs a TraceScope. Empty if the size is negative or huge, or the factor is not a positive number of moderate size.
std::optional<Sym> rounded(const ScaledSize& value, Rounding rounding);

}  // namespace fusee
