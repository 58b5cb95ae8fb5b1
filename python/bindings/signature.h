#pragma once

#include <tuple>

#include "core/shape.h"

namespace fusee::python {

/// Where a program finds what it needs among a call's arguments, and what it assumed about them.
struct Signature {
  /// The position of the argument for each size, and for each input. Packed weights need none: they come last in both.
  std::vector<size_t> sizes;
  std::vector<size_t> inputs;

  /// Inputs that are written, and so must not overlap any other.
  std::vector<size_t> written;
  /// How many bytes each input spans. Empty if none is written.
  Shape extents;
  /// Inputs that hold one double, and the value that each had to be given while tracing.
  std::vector<std::pair<size_t, double>> fixed_floats;
  /// Integer arguments that must equal a function of the sizes, and inputs whose sizes and strides nobody else checks.
  std::vector<std::pair<size_t, Sym>> expected;
  std::vector<size_t> unchecked;
  /// Further functions of the sizes that the caller wants to know.
  Shape integers;
  /// As in `LoadOptions`.
  std::vector<size_t> frozen;
  std::vector<size_t> host_inputs;
  std::vector<size_t> host_outputs;

  auto fields() {
    return std::tie(sizes, inputs, written, extents, fixed_floats, expected, unchecked, integers, frozen, host_inputs,
                    host_outputs);
  }
};

}  // namespace fusee::python
