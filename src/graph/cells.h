// How a CPU holds quantised activations. Each row, which is a token or a pixel, is cut into cells of neighbours, and
// padded with zeros to whole ones. A cell is i32 words: a signed byte for each value, their scale in f32, and what the
// weights' zero takes away from their sum of products. So a row's bytes depend on no other row, and nothing saturates.
// Values that are never negative have no sign, and so a bit more; the weights then have a sign, and a zero of 0.
#pragma once

#include <bit>

#include "graph/graph.h"

namespace fusee {

/// Its sums of products then fit in 24 bits, and so become floats exactly.
inline constexpr int longest_cell = 512;

inline int words_in_cell(int cell) { return cell / 4 + 2; }
inline Sym words_in_cells(const Sym& values, int cell) { return ceil_div(values, cell) * words_in_cell(cell); }
inline Sym values_in_cells(const Sym& words, int cell) { return words / words_in_cell(cell) * cell; }

/// The number of products in each sum of a `matmul` or a `packed_matmul`.
inline Sym depth_of(const Node& product) {
  const Sym& length = product.operands[0]->sizes().back();
  return product.op == Prim::packed_matmul && product.cell_size() > 0 ? values_in_cells(length, product.cell_size())
                                                                      : length;
}

/// Rotating spreads an outlier over so many neighbours. Value i adds `rotation_sign(i) * hadamard_sign(i, j)` times
/// itself to value j. Weights are rotated alike, and divided by this number, which leaves their products as they were.
inline int rotation_size(int cell) { return cell % 64 == 0 ? 64 : 32; }
inline int hadamard_sign(unsigned i, unsigned j) { return std::popcount(i & j) % 2 == 0 ? 1 : -1; }
/// A bent function. Without it, the mean of values that are all positive would become an outlier.
inline int rotation_sign(unsigned i) { return hadamard_sign(i % 8, i / 8); }

}  // namespace fusee
