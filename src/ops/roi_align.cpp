// torchvision's RoIAlign, from He et al., "Mask R-CNN". Each box is cut into bins, and a bin is the mean of a grid of
// bilinear samples. All samples form one list, in which each bin is a segment, so that boxes may have grids of
// different sizes. The vector lanes run along the channels.

#include "ops/roi_align.h"

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// How the boxes are cut along y or x. Each tensor has an element for each bin of each box.
struct Axis {
  Tensor bin_start;
  Tensor bin_size;
  /// The number of samples in a bin.
  Tensor samples;
};

/// A pixel that each sample reads along one axis, and its weight.
struct Tap {
  Tensor pixel;
  Tensor weight;
};

/// Along y and along x.
using Taps = std::array<std::array<Tap, 2>, 2>;

/// The bins have `sizes`, which are boxes, rows and columns, and `dim` is one of the last two.
Axis axis_of(const Tensor& boxes, const Shape& sizes, int dim, double scale, int64_t samples, bool is_aligned) {
  const auto edge = [&](int column) {
    return unsqueeze(slice(boxes, 1, column, 1), 2) * scale - (is_aligned ? 0.5 : 0);
  };
  const Tensor start = edge(3 - dim);
  const Tensor extent = edge(5 - dim) - start;
  const Tensor size = (is_aligned ? extent : maximum(extent, 1)) / sizes[dim];
  // A box that is reversed or not finite has no samples.
  const Tensor adapted = where(less(0, size) & less(size, 0x1p31), elementwise(Prim::ceil, size), 0);
  return {broadcast_to(start + cast(positions(sizes, dim), size.dtype()) * size, sizes), broadcast_to(size, sizes),
          full({size.dtype(), sizes}, samples > 0 ? Operand(samples) : adapted)};
}

/// The two pixels around sample `number` of each bin. One that lies more than a pixel outside the image counts as 0.
std::array<Tap, 2> taps_of(const Axis& axis, const Tensor& number, const Sym& length) {
  const Tensor place = axis.bin_start + (cast(number, axis.samples.dtype()) + 0.5) * axis.bin_size / axis.samples;
  const Tensor is_inside = less_equal(-1, place) & less_equal(place, length);
  const Tensor confined = where(is_inside, minimum(maximum(place, 0), length - 1), 0);
  const Tensor low = elementwise(Prim::floor, confined);
  const Tensor pixel = minimum(cast(low, DType::i64), length - 1);
  return {Tap{pixel, where(is_inside, 1 - (confined - low), 0)}, Tap{minimum(pixel + 1, length - 1), confined - low}};
}

/// The list of samples.
struct Samples {
  /// The shape in which they are in order, and to which `images` and the taps broadcast.
  Shape sizes;
  Tensor images;
  Taps taps;
  /// Where each bin's samples start, and then where the last one's end.
  Tensor bounds;
};

Samples fixed_grids(const Tensor& x, const Tensor& images, const Axis& y_axis, const Axis& x_axis, int64_t side) {
  // Each axis has only the dimensions that it varies along.
  const auto taps = [&](const Axis& axis, int dim) {
    const auto own = [&](const Tensor& t) { return placed_at(slice(t, 3 - dim, 0, 1), 0, 5); };
    return taps_of({own(axis.bin_start), own(axis.bin_size), own(axis.samples)}, placed_at(iota(side), dim + 2, 5),
                   x.size(dim + 1));
  };
  Shape sizes = images.sizes();
  sizes.insert(sizes.end(), {side, side});
  return {sizes, placed_at(images, 0, 5), {taps(y_axis, 1), taps(x_axis, 2)}, iota(images.numel() + 1) * side * side};
}

Samples adaptive_grids(const Tensor& x, const Tensor& images, const Axis& y_axis, const Axis& x_axis) {
  const auto flat = [](const Tensor& t) { return reshape(t, {t.numel()}); };
  // With this bound the sum cannot overflow, and no memory holds so many.
  const Tensor counts = cast(
      minimum(cast(flat(y_axis.samples), DType::f64) * cast(flat(x_axis.samples), DType::f64), 0x1p40), DType::i64);
  const Tensor bounds = pad(operators().at("aten::cumsum").call(counts, 0), 0, 1, 0, 0);
  const Sym total = read_number(slice(bounds, 0, counts.numel(), 1), {.guess = 4 * counts.numel().hint(), .lowest = 0});
  const Tensor bin =
      unbox<Tensor>(operators().at("aten::repeat_interleave.Tensor").call_boxed({counts}, {{"output_size", total}}));
  const auto own = [&](const Tensor& t) { return take(flat(t), 0, bin); };
  const auto taps = [&](const Axis& axis, const Tensor& number, int dim) {
    return taps_of({own(axis.bin_start), own(axis.bin_size), own(axis.samples)}, number, x.size(dim));
  };
  // Floats divide in vectors, and integers do not.
  const Tensor number = cast(iota(total) - own(bounds), DType::f64);
  const Tensor width = cast(own(x_axis.samples), DType::f64);
  const Tensor row = elementwise(Prim::floor, number / width);
  return {{total}, own(images), {taps(y_axis, row, 2), taps(x_axis, number - row * width, 3)}, bounds};
}

/// Each bin's sum, as [bins, channels].
Tensor sum_samples(const Tensor& x, const Samples& samples) {
  const Shape sizes{product(samples.sizes), x.size(1)};
  const auto listed = [&](const Tensor& t) {
    return broadcast_to(reshape(broadcast_to(t, samples.sizes), {sizes[0], 1}), sizes);
  };
  const auto pixels = [&](const Tap& row, const Tap& column) {
    return widen(gather(x, {listed(samples.images), positions(sizes, 1), listed(row.pixel), listed(column.pixel)})) *
           listed(cast(row.weight * column.weight, compute_type(x.dtype())));
  };
  const auto& [rows, columns] = samples.taps;
  const Tensor values = pixels(rows[0], columns[0]) + pixels(rows[0], columns[1]) + pixels(rows[1], columns[0]) +
                        pixels(rows[1], columns[1]);
  return call_primitive(Prim::segment_reduce, {values, samples.bounds}, {std::string("sum")});
}

/// Copying the images so that their channels are innermost pays unless the samples touch only a small part of them.
Tensor sum_in_best_layout(const Tensor& x, const Samples& samples) {
  constexpr int pixels_per_sample = 2;
  const Sym margin = product(samples.sizes) * pixels_per_sample - x.size(0) * x.size(2) * x.size(3);
  const auto in_place = [&] { return Tensors{sum_samples(x, samples)}; };
  const auto from_copy = [&] {
    const Tensor turned = permute(x, {0, 2, 3, 1});
    const Tensor copy = call_primitive(Prim::copy, {turned}, {contiguous_strides(turned.sizes())});
    return Tensors{sum_samples(permute(copy, {0, 3, 1, 2}), samples)};
  };
  // Either way is right for all sizes, so an example decides without a guard.
  return (depends_on_data(margin) ? branch(margin, from_copy, in_place)
          : margin.hint() >= 0    ? from_copy()
                                  : in_place())[0];
}

Tensor roi_align(const Tensor& x, const Tensor& rois, double scale, const Sym& height, const Sym& width, int64_t side,
                 bool is_aligned) {
  require<Unsupported>(x.rank() == 4 && rois.rank() == 2 && assume_equal(rois.size(1), 5) && is_float(x.dtype()) &&
                           is_float(rois.dtype()),
                       "roi_align needs images and rows of 5 numbers, all in floating point");
  const Shape bins{rois.size(0), height, width};
  const Type type{x.dtype(), {bins[0], x.size(1), height, width}};
  if (product(type.sizes) == 0) return full(type, 0);
  require<Unsupported>(assume_at_most(1, x.size(2)) && assume_at_most(1, x.size(3)), "roi_align needs pixels");
  const Tensor boxes = widen(rois);
  const Tensor image = call_primitive(Prim::check_index, {cast(slice(boxes, 1, 0, 1), DType::i64)}, {x.size(0), false});
  const Tensor images = broadcast_to(unsqueeze(image, 2), bins);
  const Axis y_axis = axis_of(boxes, bins, 1, scale, side, is_aligned);
  const Axis x_axis = axis_of(boxes, bins, 2, scale, side, is_aligned);
  const Tensor sums = sum_in_best_layout(
      x, side > 0 ? fixed_grids(x, images, y_axis, x_axis, side) : adaptive_grids(x, images, y_axis, x_axis));
  const Tensor counts = cast(reshape(maximum(y_axis.samples * x_axis.samples, 1), {product(bins), 1}), sums.dtype());
  return permute(reshape(cast(sums / counts, x.dtype()), {bins[0], height, width, x.size(1)}), {0, 3, 1, 2});
}

}  // namespace

void define_roi_align(Registry& ops) {
  ops.composite(
      "torchvision::roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt "
      "pooled_width, int sampling_ratio, bool aligned) -> Tensor",
      roi_align);
}

}  // namespace fusee
