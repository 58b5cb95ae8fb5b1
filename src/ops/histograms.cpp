// Histograms of points in any number of dimensions, and reductions of segments.

#include "ops/histograms.h"

#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;
using MaybeRange = std::optional<std::vector<double>>;

/// Its operand, which must lie in [0, size), or the call raises.
Tensor checked(const Tensor& integers, const Sym& size) {
  return call_primitive(Prim::check_index, {cast(integers, DType::i64)}, {size, false});
}

/// The last dimension of `points` holds each one's coordinates.
Tensor coordinate(const Tensor& points, int dim) {
  const Tensor column = slice(points, points.rank() - 1, dim, 1);
  return reshape(column, {column.numel()});
}

Tensor even_edges(const Tensor& values, const Sym& bins, const double* range) {
  Tensor low = full({values.dtype(), {}}, range != nullptr ? range[0] : 0);
  Tensor high = full(low.type, range != nullptr ? range[1] : 1);
  if (range == nullptr && !is_equal(values.numel(), 0)) {
    low = reshape(reduce(values, {0}, "min"), {});
    high = reshape(reduce(values, {0}, "max"), {});
  }
  // Eager refuses a range that is not finite, or is reversed.
  const Tensor is_bad = ~(less(-infinity, low) & less_equal(low, high) & less(high, infinity));
  const Tensor margin = cast(equal(low, high), low.dtype()) * 0.5 + cast(checked(is_bad, 1), low.dtype());
  return unbox<Tensor>(operators()
                           .at("aten::linspace.Tensor_Tensor")
                           .call_boxed({low - margin, high + margin, bins + 1}, {{"dtype", values.dtype()}}));
}

Tensors edges_for(const Tensor& points, const Shape& bins, const MaybeRange& range) {
  require<Unsupported>(!range || range->size() == 2 * bins.size(), "a range needs two ends for each dimension");
  Tensors edges;
  for (int dim = 0; dim < std::ssize(bins); ++dim)
    edges.push_back(even_edges(coordinate(points, dim), bins[dim], range ? &range->at(2 * size_t(dim)) : nullptr));
  return edges;
}

/// A bin holds its lower edge, and the last one its upper edge too.
Tensor count_points(const Tensor& points, const Tensors& edges, const MaybeTensor& weights, bool is_density) {
  const int rank = static_cast<int>(edges.size());
  require<Unsupported>(rank > 0 && points.rank() > 1 && assume_equal(points.size(-1), rank),
                       "a histogram needs bins for each coordinate");
  const Shape each{coordinate(points, 0).numel()};
  Shape sizes;
  Tensor place = full({DType::i64, each}, 0);
  Tensor is_inside = full({DType::boolean, each}, true);
  Tensor volumes = full({points.dtype(), {}}, 1);
  for (int dim = 0; dim < rank; ++dim) {
    const Tensor values = coordinate(points, dim);
    const Sym bins = sizes.emplace_back(edges[dim].numel() - 1);
    const Tensor after =
        unbox<Tensor>(operators().at("aten::searchsorted.Tensor").call_boxed({edges[dim], values}, {{"right", true}}));
    place = place * bins + maximum(minimum(after, bins) - 1, 0);
    is_inside =
        is_inside & less_equal(slice(edges[dim], 0, 0, 1), values) & less_equal(values, slice(edges[dim], 0, bins, 1));
    volumes = volumes * placed_at(slice(edges[dim], 0, 1, bins) - slice(edges[dim], 0, 0, bins), dim, rank);
  }
  const Tensor amounts = where(is_inside, weights ? reshape(*weights, each) : full({points.dtype(), each}, 1), 0);
  const Tensor totals =
      operators().at("aten::scatter_add").call(full({points.dtype(), {product(sizes)}}, 0), 0, place, amounts);
  return is_density ? reshape(totals / reduce(totals, {0}, "sum"), sizes) / volumes : reshape(totals, sizes);
}

Tensors histogram(const Tensor& x, const Tensor& edges, const MaybeTensor& weights, bool is_density) {
  return {count_points(reshape(x, {x.numel(), 1}), {edges}, weights, is_density), edges};
}

/// Where each segment starts, and then where the last one ends.
Tensor bounds_from_lengths(const Tensor& lengths, const Sym& total, bool may_fall_short) {
  const int last = lengths.rank() - 1;
  const Tensor ends = pad(operators().at("aten::cumsum").call(checked(lengths, total + 1), last), last, 1, 0, 0);
  // The check gives 0, unless the call raises.
  return may_fall_short ? ends : ends + checked(slice(ends, last, lengths.size(last), 1) - total, 1);
}

Tensor reduce_segments(const Tensor& x, const std::string& name, const MaybeTensor& lengths, const MaybeTensor& indices,
                       const MaybeTensor& offsets, int axis, bool is_unchecked, const std::optional<Operand>& initial) {
  axis = wrap_dim(axis, x.rank());
  require<Unsupported>(!indices && (offsets || lengths) && (offsets ? offsets : lengths)->rank() == axis + 1,
                       "it needs lengths or offsets, whose last dimension is the axis");
  const Sym& length = x.size(axis);
  const Tensor bounds = checked(offsets ? *offsets : bounds_from_lengths(*lengths, length, is_unchecked), length + 1);
  const Sym outer = product(std::span(x.sizes()).first(axis));
  const Sym inner = product(std::span(x.sizes()).subspan(axis + 1));
  const Sym count = bounds.size(axis) - 1;
  const std::string kind = name == "mean" ? "sum" : name == "amax" || name == "amin" ? name.substr(1) : name;
  Tensor result = full({compute_type(x.dtype()), {outer, count, inner}}, identity_of(kind, x.dtype()));
  const Tensor starts = reshape(bounds, {outer, count + 1, 1});
  if (!is_equal(x.numel(), 0)) {
    // All rows' segments are reduced in one go, with one more between each row's last and the next row's first.
    const Tensor all = reshape(starts + placed_at(iota(outer), 0, 3) * length, {outer * (count + 1)});
    const Tensor totals = call_primitive(
        Prim::segment_reduce, {reshape(widen(x), {outer * length, inner}), pad(all, 0, 0, 1, outer * length)}, {kind});
    result = slice(reshape(totals, {outer, count + 1, inner}), 1, 0, count);
  }
  const Prim combine = kind == "sum"    ? Prim::add
                       : kind == "prod" ? Prim::mul
                       : kind == "max"  ? Prim::maximum
                                        : Prim::minimum;
  if (initial) result = elementwise(combine, result, *initial);
  if (name == "mean") {
    const Tensor sizes = slice(starts, 1, 1, count) - slice(starts, 1, 0, count);
    result = result / cast(initial ? maximum(sizes, 1) : sizes, result.dtype());
  }
  return cast(reshape(result, with_size(x.sizes(), axis, count)), x.dtype());
}

}  // namespace

void define_histograms(Registry& ops) {
  constexpr std::string_view weighing = "Tensor? weight=None, bool density=False";
  ops.composite(
      fmt::format("aten::histogram.bins_tensor(Tensor self, Tensor bins, *, {}) -> (Tensor hist, Tensor bin_edges)",
                  weighing),
      histogram);
  ops.composite(
      fmt::format("aten::histogram.bin_ct(Tensor self, int bins=100, *, float[]? range=None, {}) -> (Tensor hist, "
                  "Tensor bin_edges)",
                  weighing),
      [](const Tensor& x, const Sym& bins, const MaybeRange& range, const MaybeTensor& weights, bool is_density) {
        return histogram(x, edges_for(reshape(x, {x.numel(), 1}), {bins}, range)[0], weights, is_density);
      });
  ops.composite(
      fmt::format("aten::_histogramdd_bin_edges(Tensor self, int[] bins, *, float[]? range=None, {}) -> Tensor[]",
                  weighing),
      edges_for);
  ops.composite(
      fmt::format("aten::_histogramdd_from_bin_tensors(Tensor self, Tensor[] bins, *, {}) -> Tensor", weighing),
      count_points);
  ops.composite(
      fmt::format("aten::_histogramdd_from_bin_cts(Tensor self, int[] bins, *, float[]? range=None, {}) -> Tensor",
                  weighing),
      [](const Tensor& points, const Shape& bins, const MaybeRange& range, const MaybeTensor& weights,
         bool is_density) { return count_points(points, edges_for(points, bins, range), weights, is_density); });
  ops.composite(
      "aten::segment_reduce(Tensor data, str reduce, *, Tensor? lengths=None, Tensor? indices=None, Tensor? "
      "offsets=None, int axis=0, bool unsafe=False, Scalar? initial=None) -> Tensor",
      reduce_segments);
}

}  // namespace fusee
