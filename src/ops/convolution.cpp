// Convolution, plain and transposed, in any number of dimensions.

#include <algorithm>

#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/patches.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// Each list has one entry per spatial dimension.
struct Geometry {
  Shape stride;
  Shape padding;
  Shape dilation;
  Shape output_padding;
  Sym groups;
};

Tensor plain(Tensor x, const Tensor& weight, const Geometry& geometry) {
  for (int i = 0; i < x.rank() - 2; ++i) x = pad(x, i + 2, geometry.padding.at(i), geometry.padding.at(i), 0);
  return call_primitive(Prim::convolution, {x, weight}, {geometry.stride, geometry.dilation, geometry.groups});
}

/// A transposed convolution's weight as [groups, filters, taps, channels], with the last three per group.
Tensor by_group(const Tensor& weight, const Sym& groups) {
  const Sym taps = product(std::span(weight.sizes()).subspan(2));
  return permute(reshape(weight, {groups, weight.size(0) / groups, weight.size(1), taps}), {0, 2, 3, 1});
}

/// With strides of 1 no zeros come between the pixels, so it is a plain convolution with the taps reversed.
Tensor transposed_as_plain(Tensor x, const Tensor& weight, const Geometry& geometry) {
  Shape sizes = weight.sizes();
  sizes[0] = weight.size(1) * geometry.groups;
  sizes[1] = weight.size(0) / geometry.groups;
  const Tensor grouped = by_group(weight, geometry.groups);
  const Tensor reversed = reshape(transpose(slice(grouped, 2, grouped.size(2) - 1, grouped.size(2), -1), 2, 3), sizes);
  for (int dim = 2; dim < x.rank(); ++dim) {
    const Sym margin = geometry.dilation.at(dim - 2) * (weight.size(dim) - 1) - geometry.padding.at(dim - 2);
    x = pad(x, dim, margin, margin + geometry.output_padding.at(dim - 2), 0);
  }
  return call_primitive(Prim::convolution, {x, reversed}, {geometry.stride, geometry.dilation, geometry.groups});
}

/// One matmul gives each pixel's patch of the result, and reads the weight where it lies.
Tensor transposed_by_patches(const Tensor& x, const Tensor& weight, const Geometry& geometry) {
  const Tensor grouped = by_group(weight, geometry.groups);
  const Shape matrices{x.size(0), geometry.groups, grouped.size(1) * grouped.size(2), grouped.size(3)};
  const Shape pixels(x.sizes().begin() + 2, x.sizes().end());
  const Tensor products =
      call_primitive(Prim::matmul, {broadcast_to(reshape(grouped, with_size(matrices, 0, 1)), matrices),
                                    reshape(x, {x.size(0), geometry.groups, grouped.size(3), product(pixels)})});
  Shape patches = with_size(with_size(weight.sizes(), 0, x.size(0)), 1, weight.size(1) * geometry.groups);
  patches.insert(patches.end(), pixels.begin(), pixels.end());
  Tensor image = overlap_add(reshape(products, patches), geometry.stride, geometry.dilation);
  for (int i = 0; i < std::ssize(pixels); ++i) {
    const Sym covered = (pixels[i] - 1) * geometry.stride[i] + geometry.dilation[i] * (weight.size(i + 2) - 1) + 1;
    image =
        crop(image, i + 2, geometry.padding.at(i), covered - 2 * geometry.padding[i] + geometry.output_padding.at(i));
  }
  return image;
}

Tensor convolution(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, const Shape& stride,
                   const Shape& padding, const Shape& dilation, bool transposed, const Shape& output_padding,
                   const Sym& groups) {
  require<Unsupported>(is_float(x.dtype()) && x.dtype() == weight.dtype(),
                       "convolution needs operands of one floating-point dtype");
  require<Unsupported>(weight.numel() != 0, "convolution needs channels");
  const int spatial = x.rank() - 2;
  const Geometry geometry{per_dimension(stride, spatial), per_dimension(padding, spatial),
                          per_dimension(dilation, spatial), per_dimension(output_padding, spatial), groups};
  const bool is_strided = std::ranges::any_of(stride, [](const Sym& step) { return step != 1; });
  const Tensor result = !transposed  ? plain(widen(x), widen(weight), geometry)
                        : is_strided ? transposed_by_patches(widen(x), widen(weight), geometry)
                                     : transposed_as_plain(widen(x), widen(weight), geometry);
  return cast(bias ? result + placed_at(widen(*bias), 1, x.rank()) : result, x.dtype());
}

/// For operands that are [time, batch, channels] and [taps, channels, filters].
Tensor convolution_over_time(const Tensor& x, const Tensor& weight, const Tensor& bias, const Sym& padding) {
  return permute(
      convolution(permute(x, {1, 2, 0}), permute(weight, {2, 1, 0}), bias, {1}, {padding}, {1}, false, {}, 1),
      {2, 0, 1});
}

}  // namespace

void define_convolution(Registry& ops) {
  constexpr std::string_view arguments =
      "Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
      "bool transposed, SymInt[] output_padding, SymInt groups";
  ops.composite(fmt::format("aten::convolution({}) -> Tensor", arguments), convolution);
  ops.composite(
      fmt::format("aten::_convolution({}, bool benchmark, bool deterministic, bool cudnn_enabled, bool allow_tf32) "
                  "-> Tensor",
                  arguments),
      convolution);
  ops.composite("aten::conv_tbc(Tensor self, Tensor weight, Tensor bias, int pad=0) -> Tensor", convolution_over_time);
}

}  // namespace fusee
