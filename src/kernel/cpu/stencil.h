// The microkernel of depthwise convolutions and those with narrow groups. Its lanes run along the channels.
#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

/// A pixel holds so many vectors of channels, in the image and in the sums, and so does each weight.
inline constexpr int vectors_per_pixel = 2;

struct Stencil {
  int64_t tap_rows = 1;
  int64_t tap_columns = 1;
  /// These two are along a row.
  int64_t stride = 1;
  int64_t dilation = 1;
  /// The channels in a group, and as many filters.
  int64_t group = 1;
  /// The neighbouring pixels whose sums are in registers together.
  int64_t pixels = 1;
};

/// The number of such pixels that cuts a row of `width` most evenly.
int64_t stencil_pixels(const Target& target, int64_t width, int64_t tap_columns);

/// Computes `runs` times `stencil.pixels` neighbouring sums of one row, for the first `vectors` of each pixel. `image`
/// is the first pixel's window, whose rows of taps are `tap_row_bytes` apart. `weights` are [tap rows, group, tap
/// columns].
void apply_stencil(Emitter& out, const Stencil& stencil, Value image, Value tap_row_bytes, Value weights, Value sums,
                   Value runs, Value vectors);

}  // namespace fusee::kernel
