// The microkernels that multiply bytes: activations with a sign times weights without one, or the other way round.
#pragma once

#include "kernel/cpu/gemm/microkernel.h"

namespace fusee::kernel {

/// Scales are fetched a panel and so many cells ahead, which is about as far as their words.
inline constexpr int64_t scale_lines_ahead = 6;

/// The magnitude that a cell's largest value gets, beside weights with this zero.
int largest_activation(int zero, const Target& target);
inline bool has_unsigned_rows(const Microkernel& kernel) {
  return kernel.cell > 0 ? kernel.format->has_sign() : kernel.row_dtype == DType::u8;
}
/// Whether weights with this zero lose it before they are multiplied.
bool has_signed_weights(int zero, const Target& target);

/// `dot_bytes` in plain arithmetic, for weights without a sign.
Value emulated_dot_bytes(Value weights, Value activations, Value sums);

/// Writes so many groups of a panel of narrow integers as bytes.
void widen_panel(Emitter& out, const WeightFormat& format, Value words, int64_t groups, Value to);

/// What a cell adds to one vector of a row's sums, from the integer sums of its products.
struct CellProduct {
  Value place;
  Value integers;
  Value activation_scale;
  std::optional<Value> weight_scales;

  /// The first cell replaces what is there.
  void add(bool is_first) const;
};

/// The scales of a panel's weights for one cell, from a column on, if the format has them.
std::optional<Value> load_cell_scales(const WeightFormat& format, Value scales, Value cell, int column, int lanes);

}  // namespace fusee::kernel
