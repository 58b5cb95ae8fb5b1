// The two directions between a matrix [columns, depth] and its packed form, as primitives in the graph being traced.
#pragma once

#include "dispatch/value.h"
#include "graph/weight_format.h"

namespace fusee {

/// The words, and then the scales if the format has any. There is one for each `block` of a column, or if that is 0,
/// for all of it.
Tensors pack_weights(const Tensor& matrix, const WeightFormat& format, int width, int block = 0);

/// The words of a matrix that is bytes already, for the formats "i8" and "u8".
Tensor pack_bytes(const Tensor& matrix);

/// Kernels work each element out where they read it.
Tensor unpack_weights(const Tensors& packed, const WeightFormat& format, const Type& matrix);

}  // namespace fusee
