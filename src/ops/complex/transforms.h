// Discrete Fourier transforms over any dimensions, as one `fft` primitive for each.
#pragma once

#include "dispatch/value.h"

namespace fusee {

/// What a transform's result is divided by. PyTorch's operators number them alike.
enum class Normalization : uint8_t { none, by_root_of_length, by_length };

/// The longest transform that one kernel takes if its length varies. A large prime factor would make a longer one slow.
inline constexpr int64_t longest_varying_fft = 2048;

/// The dimensions are counted from the front. The last of them is the one of which a real signal's spectrum has half.
Tensor complex_to_complex(Tensor z, const Dims& dims, Normalization normalization, bool inverse);
Tensor real_to_complex(const Tensor& x, const Dims& dims, Normalization normalization, bool one_sided);
Tensor complex_to_real(Tensor z, const Dims& dims, Normalization normalization, const Sym& last_length);

/// A real signal's whole spectrum over `dims`, from the first `length / 2 + 1` frequencies along the last of them.
Tensor mirrored_spectrum(const Tensor& half, const Dims& dims, const Sym& length);

}  // namespace fusee
