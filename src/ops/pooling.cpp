// Pooling: reductions over windows of the last dimensions.

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// How the windows lie along one pooled dimension.
struct Axis {
  Sym length;
  Sym size;
  Sym step;
  Sym padding;
  Sym dilation;
  Sym count;
  /// In ceil mode the last window may reach past the padding.
  Sym padding_after;
};

using Axes = std::vector<Axis>;

Axes axes_of(const Tensor& x, int spatial, const Shape& size, const Shape& step, const Shape& padding,
             const Shape& dilation, bool ceil_mode) {
  Axes axes;
  for (int i = 0; i < spatial; ++i) {
    const auto entry = [i](const Shape& values) { return values.at(values.size() == 1 ? 0 : i); };
    Axis axis{x.size(i - spatial), entry(size), entry(step.empty() ? size : step), entry(padding), entry(dilation)};
    axis.padding_after = ceil_mode ? axis.padding + axis.step - 1 : axis.padding;
    axis.count =
        (axis.length + axis.padding + axis.padding_after - axis.dilation * (axis.size - 1) - 1) / axis.step + 1;
    // No window starts in the padding on the right.
    if (ceil_mode && is_at_most(axis.length + axis.padding, (axis.count - 1) * axis.step)) axis.count = axis.count - 1;
    axes.push_back(axis);
  }
  return axes;
}

/// Each pooled dimension becomes its windows, and each window's elements become a dimension at the end.
Tensor windows(Tensor x, const Axes& axes, const Operand& filler) {
  const int first = x.rank() - static_cast<int>(axes.size());
  for (int i = 0; i < std::ssize(axes); ++i) x = pad(x, first + i, axes[i].padding, axes[i].padding_after, filler);
  for (int i = 0; i < std::ssize(axes); ++i)
    x = window(x, first + i, axes[i].count, axes[i].step, axes[i].size, axes[i].dilation);
  return x;
}

Dims last_dims(const Tensor& x, int count) {
  Dims dims = all_dims(x.rank());
  dims.erase(dims.begin(), dims.end() - count);
  return dims;
}

/// The maxima of windows whose elements are the last dimensions of `values`, and of these `places` that of the first
/// maximum, or of the last NaN. All places are less than `nowhere`, which marks padding.
Tensors maxima_of(const Tensor& values, const Tensor& places, const Sym& nowhere, int spatial, DType dtype) {
  const Dims dims = last_dims(values, spatial);
  const Tensor maxima = reduce(values, dims, "max");
  const Tensor place = where(is_nan(maxima), reduce(where(is_nan(values), places, -1), dims, "max"),
                             reduce(where(equal(values, maxima), places, nowhere), dims, "min"));
  return {cast(squeeze(maxima, dims), dtype), squeeze(place, dims)};
}

Shape plane_of(const Tensor& x, int spatial) { return pick(x.sizes(), last_dims(x, spatial)); }

template <int spatial>
Tensors max_pool(const Tensor& x, const Shape& size, const Shape& step, const Shape& padding, const Shape& dilation,
                 bool ceil_mode) {
  const Axes axes = axes_of(x, spatial, size, step, padding, dilation, ceil_mode);
  const Tensor values =
      windows(widen(x), axes, is_float(x.dtype()) ? Operand(-infinity) : Operand(lowest_integer(x.dtype())));
  const Shape plane = plane_of(x, spatial);
  const Sym nowhere = product(plane);
  return maxima_of(values, windows(reshape(iota(nowhere), plane), axes, nowhere), nowhere, spatial, x.dtype());
}

/// For windows that lie anywhere. `positions_along(i)` gives those of pooled dimension `i` as [..., windows, elements].
Tensors max_pool_at(const Tensor& x, int spatial, FunctionRef<Tensor(int)> positions_along) {
  require<Unsupported>(is_float(x.dtype()), "pooling over uneven windows needs floating point");
  const int first = x.rank() - spatial;
  Tensors indices(x.rank());
  Shape sizes(x.sizes().begin(), x.sizes().begin() + first);
  sizes.resize(x.rank() + spatial, 1);
  Tensor places = full({DType::i64, {}}, 0);
  for (int i = 0; i < spatial; ++i) {
    const Tensor along = positions_along(i);
    Shape aligned(along.sizes().begin(), along.sizes().end() - 2);
    aligned.resize(sizes.size(), 1);
    aligned[first + i] = sizes[first + i] = along.size(-2);
    aligned[x.rank() + i] = sizes[x.rank() + i] = along.size(-1);
    indices[first + i] = reshape(along, aligned);
    places = places * x.size(first + i) + indices[first + i];
  }
  for (int dim = 0; dim < x.rank(); ++dim)
    indices[dim] = dim < first ? positions(sizes, dim) : broadcast_to(indices[dim], sizes);
  return maxima_of(gather(widen(x), std::move(indices)), places, product(plane_of(x, spatial)), spatial, x.dtype());
}

Tensors adaptive_max_pool(const Tensor& x, const Shape& counts) {
  require<Unsupported>(product(counts) != 0, "adaptive pooling needs at least one window");
  const int spatial = static_cast<int>(counts.size());
  return max_pool_at(x, spatial, [&](int i) {
    const Sym& length = x.size(i - spatial);
    const Sym& count = counts[i];
    const Tensor windows = unsqueeze(iota(count), 1);
    if (length % count == 0) return windows * (length / count) + iota(length / count);
    // Shorter windows repeat their last element.
    return minimum(windows * length / count + iota(length / count + 2), ((windows + 1) * length - 1) / count);
  });
}

/// Each plane has a random number per dimension, by which its windows' starts are rounded.
Tensors fractional_max_pool(const Tensor& x, const Shape& size, const Shape& counts, const Tensor& samples) {
  require<Unsupported>(!is_half(x.dtype()) && samples.dtype() == x.dtype(), "fractional pooling needs full precision");
  const int spatial = static_cast<int>(counts.size());
  Shape planes(x.sizes().begin(), x.sizes().end() - spatial);
  planes.push_back(1);
  const Tensor used = slice(samples, 0, 0, planes.size() == 3 ? planes[0] : 1);
  return max_pool_at(x, spatial, [&](int i) {
    const Tensor sample = reshape(slice(used, 2, spatial == 2 ? 1 - i : i, 1), planes);
    const Sym last_start = x.size(i - spatial) - size.at(i);
    const Tensor spacing = full({x.dtype(), {}}, last_start) / max(counts[i] - 1, 1);
    const Tensor window = iota(counts[i]);
    const Tensor start =
        cast((cast(window, x.dtype()) + sample) * spacing, DType::i64) - cast(sample * spacing, DType::i64);
    const Tensor inside = where(less(window, counts[i] - 1), minimum(maximum(start, 0), last_start), last_start);
    return unsqueeze(inside, -1) + iota(size[i]);
  });
}

/// How many elements each window averages.
Operand window_sizes(const Axes& axes, bool counts_padding) {
  Sym uniform = 1;
  std::optional<Tensor> varying;
  for (int i = 0; i < std::ssize(axes); ++i) {
    const Axis& axis = axes[i];
    const Sym margin = counts_padding ? axis.padding : 0;
    if (axis.padding_after == margin) {
      uniform = uniform * axis.size;
      continue;
    }
    const Tensor start = iota(axis.count) * axis.step - axis.padding;
    const Tensor sizes = placed_at(minimum(start + axis.size, axis.length + margin) - maximum(start, -margin), i,
                                   static_cast<int>(axes.size()));
    varying = varying ? *varying * sizes : sizes;
  }
  return varying ? Operand(scaled(*varying, uniform)) : Operand(uniform);
}

template <int spatial>
Tensor average_pool(const Tensor& x, const Shape& size, const Shape& step, const Shape& padding, bool ceil_mode,
                    bool counts_padding, const std::optional<Sym>& divisor) {
  const Axes axes = axes_of(x, spatial, size, step, padding, {1}, ceil_mode);
  const Tensor values = windows(widen(x), axes, 0);
  const Dims dims = last_dims(values, spatial);
  return cast(squeeze(reduce(values, dims, "sum"), dims) / (divisor ? *divisor : window_sizes(axes, counts_padding)),
              x.dtype());
}

/// Averages one dimension into `count` windows, which may differ in size and overlap.
Tensor adapt(const Tensor& x, int dim, const Sym& count) {
  const Sym& length = x.size(dim);
  if (length % count == 0)
    return squeeze(reduce(window(x, dim, count, length / count, length / count), {x.rank()}, "mean"), {x.rank()});
  const Tensor windows = unsqueeze(iota(count), 1);
  const Tensor start = windows * length / count;
  const Tensor end = ((windows + 1) * length + (count - 1)) / count;
  const Tensor position = start + iota(length / count + 2);
  const auto aligned = [&](const Tensor& per_window) { return placed_at(per_window, dim, x.rank() + 1); };
  const Tensor values = where(aligned(less(position, end)), take(x, dim, minimum(position, length - 1)), 0);
  return squeeze(reduce(values, {dim + 1}, "sum") / aligned(end - start), {dim + 1});
}

Tensor adaptive_average_pool(const Tensor& x, const Shape& counts) {
  require<Unsupported>(is_float(x.dtype()) && product(counts) != 0,
                       "adaptive pooling needs floating point and at least one window");
  return widened(x, [&](Tensor v) {
    // Along the last dimension elements may be gathered, so that comes when they are fewest.
    for (int i = static_cast<int>(counts.size()); i >= 1; --i)
      v = adapt(v, wrap_dim(-i, v.rank()), counts[counts.size() - i]);
    return v;
  });
}

template <int spatial>
void define_for_rank(Registry& ops) {
  const std::string window =
      fmt::format("Tensor self, int[{0}] kernel_size, int[{0}] stride=[], int[{0}] padding=0", spatial);
  ops.composite(
      fmt::format("aten::max_pool{0}d_with_indices({1}, int[{0}] dilation=1, bool ceil_mode=False) -> (Tensor, Tensor)",
                  spatial, window),
      max_pool<spatial>);
  ops.composite(fmt::format("aten::avg_pool{}d({}, bool ceil_mode=False, bool count_include_pad=True, int? "
                            "divisor_override=None) -> Tensor",
                            spatial, window),
                average_pool<spatial>);
  ops.composite(fmt::format("aten::_adaptive_avg_pool{0}d(Tensor self, SymInt[{0}] output_size) -> Tensor", spatial),
                adaptive_average_pool);
  ops.composite(
      fmt::format("aten::adaptive_max_pool{0}d(Tensor self, int[{0}] output_size) -> (Tensor, Tensor)", spatial),
      adaptive_max_pool);
  ops.composite(fmt::format("aten::fractional_max_pool{0}d(Tensor self, int[{0}] kernel_size, int[{0}] output_size, "
                            "Tensor random_samples) -> (Tensor, Tensor)",
                            spatial),
                fractional_max_pool);
}

}  // namespace

void define_pooling(Registry& ops) {
  define_for_rank<2>(ops);
  define_for_rank<3>(ops);
}

}  // namespace fusee
