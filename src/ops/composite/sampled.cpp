// Composites that estimate from samples: derivatives, integrals, quantiles and histograms.

#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor without_first(const Tensor& x, int dim) { return aten("slice.Tensor", x, dim, 1); }
Tensor without_last(const Tensor& x, int dim) { return aten("slice.Tensor", x, dim, 0, -1); }
Tensor differences(const Tensor& x, int dim) { return aten("diff", x, 1, dim); }

/// The slope of the parabola through each sample and its neighbours. `spacing` is a number, or the samples' places.
Tensor derivative(const Tensor& samples, const Operand& spacing, int dim, bool has_curved_edges) {
  const Tensor* places = spacing.tensor() != nullptr && spacing.tensor()->rank() > 0 ? spacing.tensor() : nullptr;
  const DType dtype = floating(places != nullptr ? result_type({samples, *places}) : samples.dtype());
  const Tensor y = widen(cast(samples, dtype));
  const Sym count = y.size(dim) - 1;
  const Tensor widths =
      placed_at(places != nullptr ? differences(cast(*places, y.dtype()), 0) : full({y.dtype(), {count}}, spacing), dim,
                y.rank());
  const Tensor slopes = differences(y, dim) / widths;
  const Tensor spans = without_last(widths, dim) + without_first(widths, dim);
  const Tensor bends = differences(slopes, dim) / spans;
  const Tensor inside = places != nullptr ? without_last(slopes, dim) + without_last(widths, dim) * bends
                                          : (slice(y, dim, 2, count - 1) - slice(y, dim, 0, count - 1)) / spans;
  Tensor first = slice(slopes, dim, 0, 1);
  Tensor last = slice(slopes, dim, count - 1, 1);
  if (has_curved_edges) {
    first = first - slice(widths, dim, 0, 1) * slice(bends, dim, 0, 1);
    last = last + slice(widths, dim, count - 1, 1) * slice(bends, dim, count - 2, 1);
  }
  return cast(concat({first, inside, last}, dim), dtype);
}

/// Serves all overloads, in which the spacing and the dimensions may each be absent, one or several.
Value gradient(const Operator&, KeySet, Stack& arguments) {
  if (arguments.size() == 3) arguments.emplace(arguments.begin() + 1);
  const auto y = unbox<Tensor>(arguments[0]);
  const Value& given = arguments[2];
  const Dims dims = given.is_none()               ? all_dims(y.rank())
                    : given.get_if<Value::List>() ? unbox<Dims>(given)
                                                  : Dims{unbox<int>(given)};
  Tensors results;
  for (const int dim : dims) {
    const auto* each = arguments[1].get_if<Value::List>();
    const Value& spacing = each != nullptr ? each->at(results.size()) : arguments[1];
    results.push_back(derivative(y, spacing.is_none() ? Operand(1) : unbox<Operand>(spacing), wrap_dim(dim, y.rank()),
                                 unbox<int>(arguments[3]) == 2));
  }
  return results;
}

/// The trapezoid rule. `spacing` is a number, or the samples' places.
template <bool accumulates>
Tensor integrate(const Tensor& y, const Operand& spacing, int dim) {
  dim = wrap_dim(dim, y.rank());
  Operand widths = spacing;
  if (const Tensor* x = spacing.tensor(); x != nullptr && x->rank() > 0)
    widths = differences(
        widen(placed_at(*x, x->rank() == 1 ? dim : std::max(y.rank() - x->rank(), 0), std::max(x->rank(), y.rank()))),
        dim);
  const DType dtype = floating(result_type({y, spacing}));
  const Tensors parts = promoted({without_last(y, dim), without_first(y, dim), widths}, compute_type(dtype));
  const Tensor areas = (parts[0] + parts[1]) * parts[2] * 0.5;
  // For no samples, eager gives zeros of their own dtype.
  return cast(accumulates ? aten("cumsum", areas, dim) : aten("sum.dim_IntList", areas, Dims{dim}),
              !accumulates && y.size(dim) == 0 ? y.dtype() : dtype);
}

template <bool skips_nan>
Tensor quantile(const Tensor& x, Any wanted, std::optional<int> given, bool keeps, const std::string& between) {
  const int dim = wrap_dim(given.value_or(0), x.rank());
  const Tensor rows = given ? aten("movedim.int", at_least_1d(x), dim, -1) : reshape(x, {x.numel()});
  const Tensor sorted = aten("sort", rows);
  const Tensor shares =
      wanted.get_if<Tensor>() != nullptr ? unbox<Tensor>(wanted) : full({x.dtype(), {}}, unbox<Operand>(wanted));
  const Tensor numbers = reduce(cast(~is_nan(sorted), DType::i64), {rows.rank() - 1}, "sum");
  // NaN is sorted last. A share outside [0, 1] gives a rank that is out of range, so that the call raises.
  Tensor ranks = at_least_1d(shares) * cast(maximum(numbers - 1, 0), x.dtype());
  if (!skips_nan) ranks = where(less(numbers, rows.size(-1)), rows.size(-1) - 1, ranks);
  ranks = where(less_equal(0, shares) & less_equal(shares, 1), ranks, -1);
  const auto at = [&](Prim rounding) {
    return aten("gather", sorted, -1, cast(elementwise(rounding, ranks), DType::i64));
  };
  Tensor values = at(between == "higher" ? Prim::ceil : between == "nearest" ? Prim::round : Prim::floor);
  if (between == "linear" || between == "midpoint")
    values = aten("lerp.Tensor", values, at(Prim::ceil),
                  between == "linear" ? ranks - elementwise(Prim::floor, ranks) : full(ranks.type, 0.5));
  Shape sizes = shares.sizes();
  for (int own = 0; own < x.rank(); ++own)
    if (const bool is_reduced = !given || own == dim; keeps || !is_reduced)
      sizes.push_back(is_reduced ? 1 : x.size(own));
  return reshape(aten("movedim.int", values, -1, 0), sizes);
}

/// `bins` is one count for all dimensions, a count for each, or the edges for each.
Value histogram(const Operator&, KeySet, Stack& arguments) {
  const Value& points = arguments.at(0);
  Value bins = arguments.at(1);
  if (const auto* count = bins.get_if<Sym>()) bins = Shape(specialize(unbox<Tensor>(points).size(-1)), *count);
  if (tensors_in(bins).empty()) bins = aten_all("_histogramdd_bin_edges", points, bins, arguments.at(2));
  return Value::List{aten("_histogramdd_from_bin_tensors", points, bins, arguments.at(3), arguments.at(4)), bins};
}

}  // namespace

void define_sampled_composites(Registry& ops) {
  for (const char* form : {"scalarint(Tensor self, *, Scalar? spacing=None, int? dim=None",
                           "array(Tensor self, *, int[] dim", "scalararray(Tensor self, *, Scalar spacing, int[] dim",
                           "scalarrayint(Tensor self, *, Scalar[] spacing, int? dim=None",
                           "scalarrayarray(Tensor self, *, Scalar[] spacing, int[] dim",
                           "tensorarrayint(Tensor self, *, Tensor[] spacing, int? dim=None",
                           "tensorarray(Tensor self, *, Tensor[] spacing, int[] dim"})
    ops.implement(ops.define(fmt::format("aten::gradient.{}, int edge_order=1) -> Tensor[]", form)), Key::composite,
                  gradient);
  for (const char* form : {"x(Tensor y, Tensor x, *", "dx(Tensor y, *, Scalar dx=1"}) {
    ops.composite(fmt::format("aten::trapezoid.{}, int dim=-1) -> Tensor", form), integrate<false>);
    ops.composite(fmt::format("aten::cumulative_trapezoid.{}, int dim=-1) -> Tensor", form), integrate<true>);
  }
  for (const char* form :
       {"(Tensor self, int[]", ".int_bins(Tensor self, int", ".TensorList_bins(Tensor self, Tensor[]"})
    ops.implement(ops.define(fmt::format("aten::histogramdd{} bins, float[]? range=None, Tensor? weight=None, bool "
                                         "density=False) -> (Tensor hist, Tensor[] bin_edges)",
                                         form)),
                  Key::composite, histogram);
  constexpr std::string_view rest = R"(int? dim=None, bool keepdim=False, *, str interpolation="linear") -> Tensor)";
  for (const char* form : {"(Tensor self, Tensor q", ".scalar(Tensor self, float q"}) {
    ops.composite(fmt::format("aten::quantile{}, {}", form, rest), quantile<false>);
    ops.composite(fmt::format("aten::nanquantile{}, {}", form, rest), quantile<true>);
  }
}

}  // namespace fusee
