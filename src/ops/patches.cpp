// Operators that cut images into patches or join them again, and that trade channels for pixels.

#include "ops/patches.h"

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// The dimensions of `x` before its last `count`, and then `sizes`.
Shape ending_in(const Tensor& x, int count, const Shape& sizes) {
  Shape all(x.sizes().begin(), x.sizes().end() - count);
  all.insert(all.end(), sizes.begin(), sizes.end());
  return all;
}

/// Views the last `count` dimensions as `split`, puts those in `order`, and merges them into `merged`.
Tensor rearranged(const Tensor& x, int count, const Shape& split, const Dims& order, const Shape& merged) {
  if (x.numel() == 0) return full({x.dtype(), ending_in(x, count, merged)}, 0);
  const int leading = x.rank() - count;
  Dims dims = all_dims(leading);
  for (int dim : order) dims.push_back(leading + dim);
  return reshape(permute(reshape(x, ending_in(x, count, split)), dims), ending_in(x, count, merged));
}

Tensor pixel_shuffle(const Tensor& x, const Sym& factor) {
  const Sym channels = x.size(-3) / (factor * factor);
  return rearranged(x, 3, {channels, factor, factor, x.size(-2), x.size(-1)}, {0, 3, 1, 4, 2},
                    {channels, x.size(-2) * factor, x.size(-1) * factor});
}

Tensor pixel_unshuffle(const Tensor& x, const Sym& factor) {
  const Sym height = x.size(-2) / factor;
  const Sym width = x.size(-1) / factor;
  return rearranged(x, 3, {x.size(-3), height, factor, width, factor}, {0, 2, 4, 1, 3},
                    {x.size(-3) * factor * factor, height, width});
}

Tensor channel_shuffle(const Tensor& x, const Sym& groups) {
  const Shape image(x.sizes().begin() + 1, x.sizes().end());
  const Sym pixels = product(std::span(image).subspan(1));
  return rearranged(x, x.rank() - 1, {groups, x.size(1) / groups, pixels}, {1, 0, 2}, image);
}

Sym patch_count(const Sym& padded_length, const Sym& taps, const Sym& dilation, const Sym& stride) {
  return (padded_length - dilation * (taps - 1) - 1) / stride + 1;
}

Tensor image_to_columns(Tensor x, const Shape& taps, const Shape& dilation, const Shape& padding, const Shape& stride) {
  const int first = x.rank() - 2;
  for (int i = 0; i < 2; ++i) x = pad(x, first + i, padding.at(i), padding.at(i), 0);
  for (int i = 0; i < 2; ++i) {
    const Sym count = patch_count(x.size(first + i), taps.at(i), dilation.at(i), stride.at(i));
    x = window(x, first + i, count, stride[i], taps[i], dilation[i]);
  }
  return rearranged(x, 5, Shape(x.sizes().end() - 5, x.sizes().end()), {0, 3, 4, 1, 2},
                    {x.size(-5) * product(taps), x.size(-4) * x.size(-3)});
}

Tensor columns_to_image(const Tensor& x, const Shape& pixels, const Shape& taps, const Shape& dilation,
                        const Shape& padding, const Shape& stride) {
  require<Unsupported>(x.dtype() != DType::boolean, "patches of bools cannot be added");
  const Sym channels = x.size(-2) / product(taps);
  const Shape sizes = ending_in(x, 2, {channels, pixels.at(0), pixels.at(1)});
  if (x.numel() == 0) return full({x.dtype(), sizes}, 0);
  Shape split{x.rank() == 3 ? x.size(0) : 1, channels, taps.at(0), taps.at(1)};
  for (int i = 0; i < 2; ++i)
    split.push_back(patch_count(pixels[i] + 2 * padding.at(i), taps[i], dilation.at(i), stride.at(i)));
  Tensor image = overlap_add(reshape(widen(x), split), stride, dilation);
  for (int i = 0; i < 2; ++i) image = crop(image, i + 2, padding[i], pixels[i]);
  return cast(reshape(image, sizes), x.dtype());
}

/// The reverse of `unfold`: puts the windows back, and adds where they overlap.
Tensor fold_windows(const Tensor& windows, const Shape& sizes, int dim, const Sym& size, const Sym& step) {
  require<Unsupported>(!sizes.empty() && windows.numel() != 0, "there are no windows to put back");
  const int last = static_cast<int>(sizes.size()) - 1;
  dim = wrap_dim(dim, last + 1);
  const Tensor rows = transpose(widen(windows), dim, last);
  const Shape others(rows.sizes().begin(), rows.sizes().end() - 2);
  const Tensor patches = transpose(reshape(rows, {1, product(others), rows.size(last), size}), 2, 3);
  const Tensor signals = crop(overlap_add(patches, {step}, {1}), 2, 0, sizes[dim]);
  return cast(transpose(reshape(signals, ending_in(rows, 2, {sizes[dim]})), dim, last), windows.dtype());
}

}  // namespace

Shape per_dimension(const Shape& values, int count) { return values.size() == 1 ? Shape(count, values[0]) : values; }

Tensor crop(const Tensor& x, int dim, const Sym& start, const Sym& size) {
  const Sym missing = start + size - x.size(dim);
  return slice(is_at_most(missing, 0) ? x : pad(x, dim, 0, missing, 0), dim, start, size);
}

// Pixel `q * stride + r` is the sum over `j` of tap `j * stride + r` of the patch at `q - j`. So it is a reduction
// whose indices are linear in `q`, `r` and `j`, and needs no scatter.
Tensor overlap_add(Tensor patches, const Shape& stride, const Shape& dilation) {
  const int spatial = (patches.rank() - 2) / 2;
  Shape image{patches.size(0), patches.size(1)};
  Shape terms = image;
  terms.resize(2 + 3 * spatial);
  Dims summed;
  Dims interleaved{0, 1};
  for (int i = 0; i < spatial; ++i) {
    const int tap = 2 + i;
    const int place = tap + spatial;
    const Sym overlaps = ceil_div(dilation.at(i) * (patches.size(tap) - 1) + 1, stride.at(i));
    terms[tap] = stride[i];
    terms[place] = patches.size(place) + overlaps - 1;
    terms[place + spatial] = overlaps;
    summed.push_back(place + spatial);
    interleaved.insert(interleaved.end(), {place, tap});
    image.push_back(terms[place] * stride[i]);
    if (const Shape spread = with_size(patches.sizes(), tap, overlaps * stride[i]); spread != patches.sizes())
      patches = slice_scatter(full({patches.dtype(), spread}, 0), patches, tap, 0, dilation[i]);
    patches = pad(patches, place, overlaps - 1, overlaps - 1, 0);
  }
  if (product(pick(terms, summed)) != 1) {
    Tensors indices;
    for (int dim = 0; dim < patches.rank(); ++dim) indices.push_back(positions(terms, dim));
    for (int i = 0; i < spatial; ++i) {
      const Tensor j = positions(terms, summed[i]);
      indices[2 + i] = indices[2 + i] + j * stride[i];
      indices[2 + spatial + i] = indices[2 + spatial + i] + (terms[summed[i]] - 1) - j;
    }
    patches = squeeze(reduce(gather(patches, std::move(indices)), summed, "sum"), summed);
  }
  return reshape(permute(patches, interleaved), image);
}

void define_patches(Registry& ops) {
  ops.composite("aten::unfold_backward(Tensor grad_in, SymInt[] input_sizes, int dim, int size, int step) -> Tensor",
                fold_windows);
  ops.composite("aten::pixel_shuffle(Tensor self, int upscale_factor) -> Tensor", pixel_shuffle);
  ops.composite("aten::pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor", pixel_unshuffle);
  ops.composite("aten::channel_shuffle(Tensor self, SymInt groups) -> Tensor", channel_shuffle);
  ops.composite(
      "aten::im2col(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride) -> Tensor",
      image_to_columns);
  ops.composite(
      "aten::col2im(Tensor self, SymInt[2] output_size, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] "
      "stride) -> Tensor",
      columns_to_image);
}

}  // namespace fusee
