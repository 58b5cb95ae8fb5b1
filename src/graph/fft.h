// What the pass that plans Fourier transforms and the kernel that runs them agree on.
#pragma once

#include <cmath>
#include <complex>
#include <numbers>

#include "core/sym.h"

namespace fusee {

/// A real signal of even length is transformed as half as many complex numbers: its even and odd samples are the parts.
inline Sym complex_length(std::string_view kind, const Sym& length) {
  return kind != "c2c" && proves_multiple(length, 2) ? length / 2 : length;
}

inline int64_t smallest_factor(int64_t number) {
  for (int64_t factor = 2; factor * factor <= number; ++factor)
    if (number % factor == 0) return factor;
  return number;
}

/// `exp(-2 pi i exponent / order)`, or its conjugate for the inverse transform. Quarter turns are exact.
inline std::complex<double> root_of_unity(int64_t exponent, int64_t order, bool inverse) {
  const int64_t quarters = 4 * (exponent % order);
  std::complex<double> root =
      std::polar(1., std::numbers::pi / 2 * static_cast<double>(quarters % order) / static_cast<double>(order));
  for (int64_t turn = 0; turn < quarters / order; ++turn) root = {-root.imag(), root.real()};
  return inverse ? root : std::conj(root);
}

}  // namespace fusee
