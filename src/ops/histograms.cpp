// Histograms of points in any number of dimensions.

#include "ops/histograms.h"

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;
using MaybeRange = std::optional<std::vector<double>>;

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
  // Eager refuses a range that is not finite, or is reversed, and so does the check of this index.
  const Tensor is_bad = ~(less(-infinity, low) & less_equal(low, high) & less(high, infinity));
  const Tensor zero = call_primitive(Prim::check_index, {cast(is_bad, DType::i64)}, {Sym(1), false});
  const Tensor margin = cast(equal(low, high), low.dtype()) * 0.5 + cast(zero, low.dtype());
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

/// `histc` works out each bin, where the others search among edges.
Tensor count_in_even_bins(const Tensor& x, const Sym& bins, double lowest, double highest) {
  require<Unsupported>(!is_half(x.dtype()) && lowest <= highest && highest - lowest < infinity,
                       "histc needs a finite range and full precision");
  if (x.numel() == 0) return full({x.dtype(), {bins}}, 0);
  const Tensor values = reshape(is_float(x.dtype()) ? x : cast(x, DType::f64), {x.numel()});
  Tensor low = full({values.dtype(), {1}}, lowest);
  Tensor high = full(low.type, highest);
  // Values outside the range go to one more bin.
  Tensor outside = full({DType::i64, {1}}, bins);
  if (lowest == highest) {
    low = reduce(values, {0}, "min");
    high = reduce(values, {0}, "max");
    const Tensor margin = cast(equal(low, high), low.dtype());
    low = low - margin;
    high = high + margin;
    // Eager refuses a range that is not finite, and so does the check of this index.
    outside = where(less(abs(low), infinity) & less(abs(high), infinity), outside, -1);
  }
  const Tensor place = (values - low) * bins / (high - low);
  const Tensor is_inside = less_equal(low, values) & less_equal(values, high) & less(place, infinity);
  const Tensor bin = where(is_inside, minimum(cast(where(is_inside, place, 0), DType::i64), bins - 1), outside);
  const Tensor counts =
      operators().at("aten::scatter_add").call(full({DType::i64, {bins + 1}}, 0), 0, bin, full(bin.type, 1));
  return cast(slice(counts, 0, 0, bins), x.dtype());
}

}  // namespace

void define_histograms(Registry& ops) {
  ops.composite("aten::histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor", count_in_even_bins);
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
}

}  // namespace fusee
