// Convolution, plain and transposed, in any number of dimensions.

#include "dispatch/trace.h"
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

Tensor plain(Tensor x, Tensor weight, const Geometry& geometry) {
  // Groups with as many filters as channels have a kernel of their own, which must know that.
  if (geometry.groups != 1 && x.size(1).is_constant() && is_equal(weight.size(0), x.size(1)))
    weight = reshape(weight, with_size(weight.sizes(), 0, x.size(1)));
  for (int i = 0; i < x.rank() - 2; ++i) x = pad(x, i + 2, geometry.padding.at(i), geometry.padding.at(i), 0);
  return call_primitive(Prim::convolution, {x, weight}, {geometry.stride, geometry.dilation, geometry.groups});
}

/// A transposed convolution's weight as [groups, filters, taps, channels], with the last three per group.
Tensor by_group(const Tensor& weight, const Sym& groups) {
  const Sym taps = product(std::span(weight.sizes()).subspan(2));
  return permute(reshape(weight, {groups, weight.size(0) / groups, weight.size(1), taps}), {0, 2, 3, 1});
}

Sym transposed_size(const Tensor& x, const Tensor& weight, const Geometry& geometry, int i) {
  return (x.size(i + 2) - 1) * geometry.stride.at(i) + geometry.dilation.at(i) * (weight.size(i + 2) - 1) + 1 -
         2 * geometry.padding.at(i) + geometry.output_padding.at(i);
}

/// The weights of a plain convolution that gives all phases, with its filters in the order [groups, phases...,
/// filters].
Tensor weights_by_phase(const Tensor& weight, const Shape& phases, const Sym& groups) {
  const int spatial = weight.rank() - 2;
  Shape split{groups, weight.size(0) / groups, weight.size(1)};
  Shape merged{groups * product(phases) * weight.size(1), split[1]};
  Dims order{0};
  for (int i = 0; i < spatial; ++i) {
    split.insert(split.end(), {merged.emplace_back(weight.size(i + 2) / phases[i]), phases[i]});
    order.push_back(4 + 2 * i);
  }
  order.insert(order.end(), {2, 1});
  Tensor taps = reshape(weight, split);
  for (int i = 0; i < spatial; ++i) {
    taps = slice(taps, 3 + 2 * i, merged[2 + i] - 1, merged[2 + i], -1);
    order.push_back(3 + 2 * i);
  }
  return reshape(permute(taps, order), merged);
}

/// Gives [batch, groups, phases, filters, steps...].
Tensor convolve_phases(Tensor x, const Tensor& weight, const Shape& phases, const Shape& steps,
                       const Geometry& geometry) {
  const Tensor taps = weights_by_phase(weight, phases, geometry.groups);
  Shape sizes{x.size(0), geometry.groups, product(phases), weight.size(1)};
  for (int i = 0; i < std::ssize(steps); ++i) {
    // Whole steps of the padding are cut from the image, and the rest from the result.
    const Sym reach = geometry.dilation[i] * (taps.size(i + 2) - 1);
    const Sym before = reach - geometry.padding[i] / geometry.stride[i];
    x = pad(x, i + 2, before, steps[i] + reach - before - x.size(i + 2), 0);
    sizes.push_back(steps[i]);
  }
  return reshape(
      call_primitive(Prim::convolution, {x, taps}, {Shape(steps.size(), 1), geometry.dilation, geometry.groups}),
      sizes);
}

/// Pixel `q * stride + r` of the result takes every `stride`-th tap from the `r`-th on, in reverse. So each such phase
/// is a plain convolution, and their results are interleaved. Phases with equally many taps share one convolution.
Tensor transposed_by_phases(const Tensor& x, const Tensor& weight, const Geometry& geometry) {
  const int spatial = x.rank() - 2;
  const Shape& stride = geometry.stride;
  Shape steps;
  Shape split{x.size(0), geometry.groups};
  split.insert(split.end(), stride.begin(), stride.end());
  split.push_back(weight.size(1));
  Shape image{x.size(0), geometry.groups * weight.size(1)};
  Dims order{0, 1, 2 + spatial};
  bool are_alike = true;
  for (int i = 0; i < spatial; ++i) {
    steps.push_back(ceil_div(geometry.padding[i] % stride[i] + transposed_size(x, weight, geometry, i), stride[i]));
    split.push_back(steps[i]);
    image.push_back(steps[i] * stride[i]);
    order.insert(order.end(), {3 + spatial + i, 2 + i});
    are_alike &= weight.size(i + 2) % stride[i] == 0;
  }
  Tensors parts;
  if (are_alike) parts.push_back(convolve_phases(x, weight, stride, steps, geometry));
  for (int64_t phase = 0; !are_alike && phase < product(stride).constant(); ++phase) {
    Tensor taps = weight;
    const Index first = unflatten(phase, stride);
    for (int i = 0; i < spatial; ++i)
      taps = slice(taps, i + 2, first[i], ceil_div(weight.size(i + 2) - first[i], stride[i]), stride[i]);
    parts.push_back(convolve_phases(x, taps, Shape(spatial, 1), steps, geometry));
  }
  Tensor result = reshape(permute(reshape(concat(parts, 2), split), order), image);
  for (int i = 0; i < spatial; ++i)
    result = slice(result, i + 2, geometry.padding[i] % stride[i], transposed_size(x, weight, geometry, i));
  return result;
}

/// One matmul gives each pixel's patch of the result, and reads the weight where it lies.
Tensor transposed_by_patches(const Tensor& x, const Tensor& weight, const Geometry& geometry) {
  const Tensor grouped = by_group(weight, geometry.groups);
  const Shape matrices{x.size(0), geometry.groups, grouped.size(1) * grouped.size(2), grouped.size(3)};
  const Shape pixels(x.sizes().begin() + 2, x.sizes().end());
  const Tensor rows = reshape(grouped, with_size(matrices, 0, 1));
  const Tensor columns = reshape(x, {x.size(0), geometry.groups, grouped.size(3), product(pixels)});
  const Tensor products =
      grouped.size(3) == 1 ? rows * columns : call_primitive(Prim::matmul, {broadcast_to(rows, matrices), columns});
  Shape patches = with_size(with_size(weight.sizes(), 0, x.size(0)), 1, weight.size(1) * geometry.groups);
  patches.insert(patches.end(), pixels.begin(), pixels.end());
  Tensor image = overlap_add(reshape(products, patches), geometry.stride, geometry.dilation);
  for (int i = 0; i < std::ssize(pixels); ++i)
    image = crop(image, i + 2, geometry.padding.at(i), transposed_size(x, weight, geometry, i));
  return image;
}

Tensor transposed_convolution(const Tensor& x, const Tensor& weight, const Geometry& geometry) {
  if (product(geometry.stride) == 1) return transposed_by_phases(x, weight, geometry);
  // Patches are many times the result, but the phases' weights are reordered, which takes many pixels to repay.
  constexpr int64_t fewest_pixels = 512;
  constexpr int64_t most_phases = 16;
  const Sym pixels = product(std::span(x.sizes()).subspan(2));
  const bool has_many_pixels = !pixels.is_constant() || x.size(0).hint() * pixels.constant() >= fewest_pixels;
  bool by_phases = !follows_cuda() && product(geometry.stride).is_constant() &&
                   product(geometry.stride).constant() <= most_phases && x.numel() != 0 &&
                   (weight.size(0) == geometry.groups || has_many_pixels);
  for (int i = 0; i < x.rank() - 2; ++i) {
    const Sym& taps = weight.size(i + 2);
    by_phases &= (geometry.stride.at(i) == 1 || geometry.dilation.at(i) == 1) &&
                 proves_at_most(geometry.stride[i], taps) && proves_at_most(geometry.padding.at(i) + 1, taps);
  }
  return by_phases ? transposed_by_phases(x, weight, geometry) : transposed_by_patches(x, weight, geometry);
}

Tensor convolution(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias, const Shape& stride,
                   const Shape& padding, const Shape& dilation, bool transposed, const Shape& output_padding,
                   const Sym& groups) {
  require<Unsupported>(is_float(part_type(x.dtype())) && x.dtype() == weight.dtype(),
                       "convolution needs operands of one floating-point dtype");
  require<Unsupported>(weight.numel() != 0, "convolution needs channels");
  const int spatial = x.rank() - 2;
  const Geometry geometry{per_dimension(stride, spatial), per_dimension(padding, spatial),
                          per_dimension(dilation, spatial), per_dimension(output_padding, spatial), groups};
  const Tensor result =
      transposed ? transposed_convolution(widen(x), widen(weight), geometry) : plain(widen(x), widen(weight), geometry);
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
