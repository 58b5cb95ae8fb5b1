// Sampling images at the points of a grid, and the grid of an affine map. A grid spans each side from -1 to 1.

#include "dispatch/trace.h"
#include "ops/filters.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

// In the order of PyTorch's numbers for them.
enum class Filter : uint8_t { linear, nearest, cubic };
enum class Outside : uint8_t { zeros, border, reflection };

/// One pixel that each point reads along one dimension.
struct Tap {
  Tensor position;
  Tensor is_inside;
  Tensor weight;
};

struct Side {
  Sym length;
  Outside outside;
  bool aligns_corners;
  /// Where a place that is NaN goes. Only the CPU's kernel for volumes takes it to the end.
  Sym instead_of_nan;

  Tensor in_pixels(const Tensor& coordinate) const {
    const Tensor half = full({coordinate.dtype(), {}}, aligns_corners ? length - 1 : length) * 0.5;
    return aligns_corners ? (coordinate + 1) * half : (coordinate + 1) * half - 0.5;
  }

  Tensor reflected(const Tensor& place) const {
    const double edge = aligns_corners ? 0 : -0.5;
    const Tensor period = full({place.dtype(), {}}, 2 * (aligns_corners ? length - 1 : length));
    const Tensor distance = abs(place - edge);
    const Tensor rest = distance - elementwise(Prim::trunc, distance / period) * period;
    return minimum(rest, period - rest) + edge;
  }

  /// Unless zeros surround the image, each place is moved into it.
  Tensor confined(Tensor place) const {
    if (outside == Outside::zeros) return place;
    if (outside == Outside::reflection) place = reflected(place);
    return where(is_nan(place), instead_of_nan, minimum(maximum(place, 0), length - 1));
  }

  Tap tap(const Tensor& pixel, const Tensor& weight) const {
    const Tensor is_inside = less_equal(0, pixel) & less(pixel, length);
    return {minimum(cast(where(is_inside, pixel, 0), DType::i64), length - 1), is_inside, weight};
  }

  std::vector<Tap> taps(const Tensor& coordinate, Filter filter) const {
    const Tensor place = filter == Filter::cubic ? in_pixels(coordinate) : confined(in_pixels(coordinate));
    if (filter == Filter::nearest) return {tap(elementwise(Prim::round, place), full(place.type, 1))};
    const Tensor left = elementwise(Prim::floor, place);
    const Tensor share = place - left;
    if (filter == Filter::linear) return {tap(left, 1 - share), tap(left + 1, share)};
    std::vector<Tap> all;
    for (int offset = -1; offset <= 2; ++offset)
      all.push_back(tap(confined(left + offset), cubic_weight(share - offset, usual_cubic_slope)));
    return all;
  }
};

/// Sums over the taps of each dimension for which `indices` has no entry yet.
Tensor blend(const Tensor& image, const std::vector<std::vector<Tap>>& taps, const Tensors& indices,
             const Operand& is_inside) {
  if (std::ssize(indices) == image.rank()) return where(*is_inside.tensor(), gather(image, indices), 0);
  std::optional<Tensor> sum;
  for (const Tap& tap : taps[indices.size() - 2]) {
    Tensors longer = indices;
    longer.push_back(broadcast_to(tap.position, indices[0].sizes()));
    const Tensor term = blend(image, taps, longer, tap.is_inside & is_inside) * tap.weight;
    sum = sum ? *sum + term : term;
  }
  return *sum;
}

Tensor sample(const Tensor& x, const Tensor& grid, int filter, int outside, bool aligns_corners) {
  require<Unsupported>(
      is_float(x.dtype()) && x.dtype() == grid.dtype() && filter >= 0 && filter <= 2 && outside >= 0 && outside <= 2,
      "sampling needs operands of one floating-point dtype, and a known mode");
  require<Unsupported>(!is_half(x.dtype()) || follows_cuda(), "on the CPU, eager rounds each step of a point's place");
  const int spatial = x.rank() - 2;
  Shape sizes(grid.sizes().begin(), grid.sizes().end() - 1);
  sizes.insert(sizes.begin() + 1, x.size(1));
  if (product(sizes) == 0) return full({x.dtype(), sizes}, 0);
  std::vector<std::vector<Tap>> taps;
  for (int i = 0; i < spatial; ++i) {
    // A point names the last dimension first.
    const Tensor coordinate = reshape(slice(widen(grid), spatial + 1, spatial - 1 - i, 1), with_size(sizes, 1, 1));
    const Side side{x.size(i + 2), static_cast<Outside>(outside), aligns_corners,
                    spatial == 3 && !follows_cuda() ? x.size(i + 2) - 1 : 0};
    taps.push_back(side.taps(coordinate, static_cast<Filter>(filter)));
    // Only the CPU's kernel for planes lets a weight of NaN through for a pixel that it does not read.
    if (spatial == 3 || follows_cuda())
      for (Tap& tap : taps.back()) tap.weight = where(tap.is_inside, tap.weight, 0);
  }
  return cast(blend(widen(x), taps, {positions(sizes, 0), positions(sizes, 1)}, true), x.dtype());
}

Tensor affine_grid(const Tensor& theta, const Shape& image, bool aligns_corners) {
  const int spatial = static_cast<int>(image.size()) - 2;
  require<Unsupported>(is_float(theta.dtype()), "an affine grid needs floating point");
  Shape column_sizes(spatial + 2, 1);
  column_sizes.front() = theta.size(0);
  column_sizes.back() = spatial;
  const auto column = [&](int which) { return reshape(slice(widen(theta), 2, which, 1), column_sizes); };
  Tensor grid = column(spatial);
  for (int i = 0; i < spatial; ++i) {
    const Sym& length = image[i + 2];
    const Tensor from_centre = cast(iota(length) * 2 - (length - 1), grid.dtype());
    // Eager rounds the coordinates before it maps them.
    const Tensor coordinate = widen(cast(from_centre / max(aligns_corners ? length - 1 : length, 1), theta.dtype()));
    grid = grid + column(spatial - 1 - i) * placed_at(coordinate, i + 1, spatial + 2);
  }
  return cast(grid, theta.dtype());
}

}  // namespace

void define_sampling(Registry& ops) {
  for (const int spatial : {2, 3})
    ops.composite(fmt::format("aten::grid_sampler_{}d(Tensor input, Tensor grid, int interpolation_mode, "
                              "int padding_mode, bool align_corners) -> Tensor",
                              spatial),
                  sample);
  ops.composite("aten::affine_grid_generator(Tensor theta, SymInt[] size, bool align_corners) -> Tensor", affine_grid);
}

}  // namespace fusee
