// The microkernels that multiply bytes: cells of activations with a sign, times weights without one.
#pragma once

#include "kernel/cpu/gemm/microkernel.h"

namespace fusee::kernel {

/// The magnitude that a cell's largest value gets, beside weights with this zero.
int largest_activation(int zero, const Target& target);
/// Whether weights with this zero lose it before they are multiplied.
bool has_signed_weights(int zero, const Target& target);

/// `dot_bytes` in plain arithmetic, for weights without a sign.
Value emulated_dot_bytes(Value weights, Value activations, Value sums);

/// The `quad`-th four weights of a group as bytes, for as many columns as there are lanes. The group's words for the
/// first of those are at `words`.
Value load_bytes(const WeightFormat& format, Value words, int lanes, int quad);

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
