#include "ops/complex/transforms.h"

#include <cmath>

#include "dispatch/complex_tensors.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/complex/complex_key.h"
#include "ops/complex/parts.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor along(const std::string& kind, const Tensor& x, int dim, const Sym& length, bool inverse) {
  require(assume_at_most(1, length), "a Fourier transform needs at least one point");
  const DType dtype = complex_type(part_type(x.dtype()));
  // `lower_fft` chooses by the example, and its choice for a short one must not meet a long one.
  assume_at_most(length, longest_varying_fft);
  const Parts z = parts_of(x);
  const Tensor result =
      call_primitive(Prim::fft, kind == "r2c" ? Tensors{x} : Tensors{z.re, z.im}, {Sym(dim), length, inverse, kind});
  return kind == "c2r" ? result : from_pairs(result, dtype);
}

Tensor normalized(const Tensor& x, const Sym& points, Normalization normalization) {
  if (normalization == Normalization::none) return x;
  const bool takes_root = normalization == Normalization::by_root_of_length;
  if (points.is_constant()) return times_real(x, std::pow(points.constant(), takes_root ? -0.5 : -1));
  return times_real(x, power(full({part_type(x.dtype()), {}}, points), takes_root ? -0.5 : -1));
}

Dims all_but_last(const Dims& dims) {
  require(!dims.empty(), "a real Fourier transform needs a dimension");
  return {dims.begin(), dims.end() - 1};
}

template <bool one_sided>
Tensor frequencies(const Sym& length, double spacing, std::optional<DType> dtype) {
  Tensor steps = iota(one_sided ? length / 2 + 1 : length);
  if (!one_sided) steps = where(less(steps, (length + 1) / 2), steps, steps - length);
  const DType wanted = dtype.value_or(default_float());
  require<Unsupported>(is_float(wanted), "frequencies are of floating point");
  return cast(cast(steps, compute_type(wanted)) / (full({compute_type(wanted), {}}, length) * spacing), wanted);
}

Normalization normalization_numbered(int number) {
  require(number >= 0 && number <= static_cast<int>(Normalization::by_length), "there is no normalisation {}", number);
  return static_cast<Normalization>(number);
}

Dims wrapped(Dims dims, const Tensor& x) {
  for (int& dim : dims) dim = wrap_dim(dim, x.rank());
  return dims;
}

}  // namespace

Tensor complex_to_complex(Tensor z, const Dims& dims, Normalization normalization, bool inverse) {
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) z = along("c2c", z, *dim, z.size(*dim), inverse);
  return normalized(z, product(pick(z.sizes(), dims)), normalization);
}

Tensor real_to_complex(const Tensor& x, const Dims& dims, Normalization normalization, bool one_sided) {
  const Dims others = all_but_last(dims);
  const Sym& length = x.size(dims.back());
  const Tensor half =
      normalized(complex_to_complex(along("r2c", x, dims.back(), length, false), others, Normalization::none, false),
                 product(pick(x.sizes(), dims)), normalization);
  return one_sided ? half : mirrored_spectrum(half, dims, length);
}

Tensor complex_to_real(Tensor z, const Dims& dims, Normalization normalization, const Sym& last_length) {
  const Dims others = all_but_last(dims);
  z = complex_to_complex(slice(z, dims.back(), 0, last_length / 2 + 1), others, Normalization::none, true);
  const Tensor x = along("c2r", z, dims.back(), last_length, true);
  return normalized(x, product(pick(x.sizes(), dims)), normalization);
}

Tensor mirrored_spectrum(const Tensor& half, const Dims& dims, const Sym& length) {
  const int last = dims.back();
  const Sym missing = length - half.size(last);
  if (missing == 0) return half;
  const auto completed = [&](const Tensor& part, bool negates) {
    // Frequency -k lies at `size - k`, except for 0.
    Tensor mirror = slice(part, last, missing, missing, -1);
    for (int dim : all_but_last(dims))
      mirror = concat({slice(mirror, dim, 0, 1), slice(mirror, dim, part.size(dim) - 1, part.size(dim) - 1, -1)}, dim);
    return concat({part, negates ? -mirror : mirror}, last);
  };
  const Parts z = parts_of(half);
  return joined({completed(z.re, false), completed(z.im, true)});
}

void define_transforms(Registry& ops) {
  constexpr std::string_view spacing =
      "(int n, float d=1., *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None)";
  ops.composite(fmt::format("aten::fft_fftfreq{} -> Tensor", spacing), frequencies<false>);
  ops.composite(fmt::format("aten::fft_rfftfreq{} -> Tensor", spacing), frequencies<true>);
  ops.composite("aten::_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward) -> Tensor",
                [](const Tensor& z, const Dims& dims, int normalization, bool forward) {
                  return complex_to_complex(z, wrapped(dims, z), normalization_numbered(normalization), !forward);
                });
  ops.composite("aten::_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor",
                [](const Tensor& x, const Dims& dims, int normalization, bool one_sided) {
                  return real_to_complex(x, wrapped(dims, x), normalization_numbered(normalization), one_sided);
                });
  ops.composite("aten::_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size) -> Tensor",
                [](const Tensor& z, const Dims& dims, int normalization, const Sym& length) {
                  return complex_to_real(z, wrapped(dims, z), normalization_numbered(normalization), length);
                });
}

}  // namespace fusee
