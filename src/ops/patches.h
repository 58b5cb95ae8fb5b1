#pragma once

#include "dispatch/value.h"

namespace fusee {

/// A list of one number stands for one per spatial dimension.
Shape per_dimension(const Shape& values, int count);

/// `size` positions from `start`, with zeros where `x` ends before them.
Tensor crop(const Tensor& x, int dim, const Sym& start, const Sym& size);

/// Lays patches [batch, channels, taps..., places...] out as an image [batch, channels, pixels...], and adds where they
/// overlap. The image starts with the first patch, and may have zeros after the last.
Tensor overlap_add(Tensor patches, const Shape& stride, const Shape& dilation);

}  // namespace fusee
