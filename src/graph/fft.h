// What the pass that plans Fourier transforms and the kernel that runs them agree on.
#pragma once

#include <cmath>
#include <complex>
#include <numbers>

#include "core/sym.h"
#include "graph/target.h"

namespace fusee {

/// A real signal of even length is transformed as half as many complex numbers: its even and odd samples are the parts.
inline Sym complex_length(std::string_view kind, const Sym& length) {
  return kind != "c2c" && proves_multiple(length, 2) ? length / 2 : length;
}

/// The most complex numbers of a row that has a lane to itself. The kernel has two buffers of two vectors for each, and
/// may fill half of level 2.
inline int64_t longest_row_in_a_lane(const Target& target) {
  return std::max<int64_t>(target.level2_bytes / (8 * int64_t{target.vector_bytes}), 256);
}

/// Whether the kernel can instead spread one row over all lanes. It takes whole squares of the widest vector.
inline bool can_spread(const Sym& length) {
  return length.is_constant() && length.constant() % 256 == 0 && length.constant() <= 1 << 16;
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
