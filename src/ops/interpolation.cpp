// Resizing images, one dimension after another.

#include "ops/interpolation.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "dispatch/trace.h"
#include "ops/filters.h"
#include "ops/numbers/numbers.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

enum class Mode : uint8_t { nearest, nearest_exact, linear, cubic, smooth_linear, smooth_cubic };

/// One dimension, which grows or shrinks from `length` to `count` pixels.
struct Resize {
  int dim;
  Sym length;
  Sym count;
  bool aligns_corners;
  /// What the caller gave instead of `count`. It places the samples, although `count` was rounded.
  std::optional<double> factor;

  /// The distance between two samples.
  Tensor spacing(DType dtype) const {
    const Type number{dtype, {}};
    if (aligns_corners)
      return count == 1 ? full(number, 0) : full(number, length - 1) / maximum(full(number, count - 1), 1);
    return factor ? full(number, 1 / *factor) : full(number, length) / count;
  }

  /// Where each sample lies, if pixels lie at whole numbers.
  Tensor places(DType dtype) const {
    const Tensor sample = cast(iota(count), dtype);
    return aligns_corners ? spacing(dtype) * sample : spacing(dtype) * (sample + 0.5) - 0.5;
  }

  Tensor pixels(const Tensor& x, const Tensor& positions) const {
    // Narrow integers take half the registers.
    const DType dtype = proves_at_most(length, 1 << 24) ? DType::i32 : DType::i64;
    return take(x, dim, cast(minimum(maximum(cast(positions, dtype), 0), length - 1), DType::i64));
  }
};

Tensor nearest(const Tensor& x, const Resize& resize, bool is_exact) {
  // A ratio that is a power of two is exact, so the pixels repeat and no index is needed.
  for (const int64_t whole : {1, 2, 4, 8}) {
    if (resize.count != resize.length * whole || resize.factor.value_or(whole) != static_cast<double>(whole)) continue;
    const Tensor lifted = unsqueeze(x, resize.dim + 1);
    return reshape(broadcast_to(lifted, with_size(lifted.sizes(), resize.dim + 1, whole)),
                   with_size(x.sizes(), resize.dim, resize.count));
  }
  // Eager finds the pixel in f32 whatever the image's dtype.
  const Tensor sample = cast(iota(resize.count), DType::f32);
  return resize.pixels(x, (is_exact ? sample + 0.5 : sample) * resize.spacing(DType::f32));
}

Tensor linear(const Tensor& x, const Resize& resize) {
  const Tensor place = maximum(resize.places(x.dtype()), 0);
  const Tensor left = elementwise(Prim::floor, place);
  const Tensor share = placed_at(place - left, resize.dim, x.rank());
  return resize.pixels(x, left) * (1 - share) + resize.pixels(x, left + 1) * share;
}

Tensor cubic(const Tensor& x, const Resize& resize) {
  const Tensor place = resize.places(x.dtype());
  const Tensor left = elementwise(Prim::floor, place);
  const auto term = [&](int offset) {
    const Tensor weight = cubic_weight(place - left - offset, usual_cubic_slope);
    return resize.pixels(x, left + offset) * placed_at(weight, resize.dim, x.rank());
  };
  return term(-1) + term(0) + term(1) + term(2);
}

/// Antialiasing: where the image shrinks the filter widens, and so takes in every pixel. It is cut off at the edges.
Tensor smooth(const Tensor& x, const Resize& resize, bool is_cubic) {
  const int radius = is_cubic ? 2 : 1;
  const Sym whole_spacing = resize.aligns_corners ? ceil_div(resize.length - 1, max(resize.count - 1, 1))
                            : resize.factor       ? Sym(static_cast<int64_t>(std::ceil(1 / *resize.factor)))
                                                  : ceil_div(resize.length, resize.count);
  const Tensor spacing = resize.spacing(x.dtype());
  const Tensor width = maximum(spacing, 1);
  const Tensor centre = unsqueeze(spacing * (cast(iota(resize.count), x.dtype()) + 0.5), 1);
  const Tensor first = maximum(cast(centre - width * radius + 0.5, DType::i64), 0);
  const Tensor end = minimum(cast(centre + width * radius + 0.5, DType::i64), resize.length);
  const Tensor position = first + iota(2 * radius * max(whole_spacing, 1) + 1);
  const Tensor inside = less(position, end);
  const Tensor distance = (cast(position, x.dtype()) - centre + 0.5) / width;
  const Tensor weight = where(inside, is_cubic ? cubic_weight(distance, -0.5) : maximum(1 - abs(distance), 0), 0);
  const Tensor total = reduce(weight, {1}, "sum");
  const auto aligned = [&](const Tensor& per_tap) { return placed_at(per_tap, resize.dim, x.rank() + 1); };
  const Tensor terms = resize.pixels(x, position) * aligned(weight / where(equal(total, 0), 1, total));
  return squeeze(reduce(where(aligned(inside), terms, 0), {resize.dim + 1}, "sum"), {resize.dim + 1});
}

Tensor resized(const Tensor& x, const Resize& resize, Mode mode) {
  if (mode <= Mode::nearest_exact) return nearest(x, resize, mode == Mode::nearest_exact);
  // Except in the plain cubic mode, the CPU ignores a factor that leaves the length as it is.
  const bool keeps_length = mode != Mode::cubic && !follows_cuda();
  if (resize.factor.value_or(1) == 1 ? resize.length == resize.count
                                     : keeps_length && is_equal(resize.length, resize.count))
    return x;
  if (mode == Mode::linear) return linear(x, resize);
  return mode == Mode::cubic ? cubic(x, resize) : smooth(x, resize, mode == Mode::smooth_cubic);
}

/// Some of eager's kernels take a shortcut if a length stays or doubles, whatever the factor.
bool ignores_factor(const Tensor& x, const Shape& counts, int dim, double factor, Mode mode, bool is_channels_last) {
  const auto is_times = [&](int64_t whole) {
    return factor != static_cast<double>(whole) && is_equal(counts[dim - 2], whole * x.size(dim));
  };
  if (follows_cuda() && mode <= Mode::nearest_exact) return x.rank() == 4 && is_times(1);
  if (follows_cuda())
    return mode <= Mode::cubic && factor != 1 && std::ranges::equal(counts, x.sizes() | std::views::drop(2), is_equal);
  if (mode != Mode::nearest || x.rank() == 3 || !(is_times(1) || is_times(2))) return false;
  // Of the CPU's two kernels only one has the shortcut. It takes small images, and channels-last ones.
  constexpr int64_t small_image = 128;
  return (is_channels_last && is_at_most(4, x.size(1))) ||
         (x.rank() == 4 && is_at_most(counts[0] + counts[1], small_image));
}

Tensor interpolate(const Tensor& x, const Shape& counts, bool aligns_corners,
                   const std::vector<std::optional<double>>& factors, Mode mode, bool is_channels_last) {
  require(x.rank() == std::ssize(factors) + 2 && counts.size() == factors.size(),
          "interpolation needs a size for each dimension of the image");
  const bool blends = mode > Mode::nearest_exact;
  require<Unsupported>(!blends || is_float(x.dtype()), "eager interpolates integers in fixed point");
  Tensor image = blends ? widen(x) : x;
  // Along the last dimension each pixel is gathered, so that step comes when the image is at its smallest.
  Dims order = all_dims(x.rank());
  order.erase(order.begin(), order.begin() + 2);
  if (counts.front().hint() >= x.size(2).hint()) std::ranges::reverse(order);
  for (int dim : order) {
    std::optional<double> factor = factors[dim - 2];
    if (!(factor > 0) || ignores_factor(x, counts, dim, *factor, mode, is_channels_last)) factor.reset();
    image = resized(image, {dim, x.size(dim), counts.at(dim - 2), aligns_corners, factor}, mode);
  }
  return cast(image, x.dtype());
}

/// The `vec` overload, which takes either sizes or factors.
void define_by_factors(Registry& ops, const std::string& name, const Operator& by_sizes, bool blends) {
  const Operator& op =
      ops.define(fmt::format("{}.vec(Tensor input, SymInt[]? output_size, {}float[]? scale_factors) -> Tensor", name,
                             blends ? "bool align_corners, " : ""));
  ops.implement(op, Key::composite, [&by_sizes](const Operator&, KeySet, Stack& arguments) {
    const auto x = unbox<Tensor>(arguments[0]);
    const auto factors = unbox<std::optional<std::vector<double>>>(arguments.back()).value_or(std::vector<double>());
    arguments.pop_back();
    if (!arguments[1].is_none()) return by_sizes.call_boxed(arguments);
    require(std::ssize(factors) + 2 == x.rank(), "interpolation needs a factor per dimension");
    Shape sizes;
    for (int dim = 0; dim < std::ssize(factors); ++dim)
      sizes.push_back(integer_of(calculate("trunc", {calculate("mul", {x.size(dim + 2), Number(factors[dim])})})));
    arguments[1] = sizes;
    arguments.insert(arguments.end(), factors.begin(), factors.end());
    return by_sizes.call_boxed(arguments);
  });
}

void define_mode(Registry& ops, std::string_view short_name, int spatial, Mode mode, bool is_channels_last = false) {
  const std::string usual = fmt::format("aten::{}", short_name);
  const std::string name = is_channels_last ? channels_last_form(usual) : usual;
  constexpr std::string_view factors[] = {"float? scales=None", "float? scales_h=None, float? scales_w=None",
                                          "float? scales_d=None, float? scales_h=None, float? scales_w=None"};
  const bool blends = mode > Mode::nearest_exact;
  Operator& op = ops.define(fmt::format("{}(Tensor self, SymInt[{}] output_size, {}{}) -> Tensor", name, spatial,
                                        blends ? "bool align_corners, " : "", factors[spatial - 1]));
  // Boxed, since the number of arguments varies.
  ops.implement(op, Key::composite, [=](const Operator&, KeySet, Stack& arguments) {
    std::vector<std::optional<double>> given;
    for (const Value& factor : std::span(arguments).last(spatial))
      given.push_back(unbox<std::optional<double>>(factor));
    return Value(interpolate(unbox<Tensor>(arguments[0]), unbox<Shape>(arguments[1]),
                             blends && unbox<bool>(arguments[2]), given, mode, is_channels_last));
  });
  define_by_factors(ops, name, op, blends);
}

}  // namespace

std::string channels_last_form(std::string_view name) {
  if (!name.starts_with("aten::upsample_nearest2d") && !name.starts_with("aten::upsample_nearest3d")) return {};
  return fmt::format("fusee::channels_last_{}", name.substr(name.find("upsample")));
}

void define_interpolation(Registry& ops) {
  constexpr std::string_view linear_names[] = {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"};
  for (int spatial = 1; spatial <= 3; ++spatial) {
    define_mode(ops, fmt::format("upsample_nearest{}d", spatial), spatial, Mode::nearest);
    if (spatial > 1) define_mode(ops, fmt::format("upsample_nearest{}d", spatial), spatial, Mode::nearest, true);
    define_mode(ops, fmt::format("_upsample_nearest_exact{}d", spatial), spatial, Mode::nearest_exact);
    define_mode(ops, linear_names[spatial - 1], spatial, Mode::linear);
  }
  define_mode(ops, "upsample_bicubic2d", 2, Mode::cubic);
  define_mode(ops, "_upsample_bilinear2d_aa", 2, Mode::smooth_linear);
  define_mode(ops, "_upsample_bicubic2d_aa", 2, Mode::smooth_cubic);
}

}  // namespace fusee
