// Reductions, scans and softmax.

#include <algorithm>
#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeDims = std::optional<Dims>;
using MaybeDType = std::optional<DType>;

/// Ascending and counted from the front. None, and an empty list, mean all.
Dims reduced_dims(const Tensor& x, const MaybeDims& named) {
  if (!named || named->empty() || x.rank() == 0) return all_dims(x.rank());
  Dims dims = *named;
  for (int& dim : dims) dim = wrap_dim(dim, x.rank());
  std::ranges::sort(dims);
  return dims;
}

/// Runs `compute` on the widened operand, and drops the dimensions that it left with size 1 unless they are kept.
Tensor reduction(const Tensor& x, const MaybeDims& named, bool keep,
                 FunctionRef<Tensor(const Tensor&, const Dims&)> compute) {
  const Dims dims = reduced_dims(x, named);
  const Tensor result = compute(widen(x), dims);
  return keep ? result : squeeze(result, dims);
}

Tensor reduce_by(const std::string& kind, const Tensor& x, const MaybeDims& named, bool keep) {
  const Tensor result =
      reduction(x, named, keep, [&](const Tensor& v, const Dims& dims) { return reduce(v, dims, kind); });
  return kind.starts_with("arg") ? result : cast(result, x.dtype());
}

/// Sums and products of integers are taken in 64 bits.
Tensor accumulated(const Tensor& x, MaybeDType dtype) {
  return cast(x, dtype.value_or(is_float(part_type(x.dtype())) ? x.dtype() : DType::i64));
}

Tensor total(const std::string& kind, const Tensor& x, const MaybeDims& dims, bool keep, MaybeDType dtype) {
  const Tensor terms = accumulated(x, dtype);
  return reduce_by(terms.dtype() == DType::boolean && kind == "sum" ? "max" : kind, terms, dims, keep);
}

Tensor sum_of_numbers(const Tensor& x, const MaybeDims& dims, bool keep, MaybeDType dtype) {
  return total("sum", is_float(x.dtype()) ? where(is_nan(widen(x)), 0, x) : x, dims, keep, dtype);
}

Tensor count_nonzero(const Tensor& x, const Dims& dims) {
  return total("sum", cast(x, DType::boolean), dims, false, DType::i64);
}

Tensor quantify(bool needs_all, const Tensor& x, const MaybeDims& named, bool keep) {
  Tensor truths = cast(x, DType::boolean);
  // Here an empty list means no dimensions.
  if (!named || !named->empty())
    truths = reduction(truths, named, keep, [&](const Tensor& v, const Dims& dims) {
      if (product(pick(v.sizes(), dims)) == 0) return reduce(v, dims, needs_all ? "prod" : "sum");
      return reduce(v, dims, needs_all ? "min" : "max");
    });
  return x.dtype() == DType::u8 ? cast(truths, DType::u8) : truths;
}

Tensor variance(const Tensor& x, const MaybeDims& named, std::optional<double> correction, bool keep) {
  return reduction(x, named, keep, [&](const Tensor& v, const Dims& dims) {
    const Tensor centred = v - reduce(v, dims, "mean");
    if (correction == 0) return reduce(centred * centred, dims, "mean");
    const Tensor squares = reduce(centred * centred, dims, "sum");
    return squares / maximum(full(squares.type, product(pick(v.sizes(), dims))) - correction.value_or(1), 0);
  });
}

Tensor vector_norm(const Tensor& input, double order, const MaybeDims& named, bool keep, MaybeDType dtype) {
  const Tensor x = cast(input, dtype.value_or(input.dtype()));
  const Tensor norm = reduction(x, named, keep, [&](const Tensor& v, const Dims& dims) {
    if (std::isinf(order)) return reduce(abs(v), dims, order > 0 ? "max" : "min");
    if (order == 0) return reduce(cast(not_equal(v, 0), v.dtype()), dims, "sum");
    return power(reduce(power(order == 2 ? v : abs(v), order), dims, "sum"), 1 / order);
  });
  return cast(norm, x.dtype());
}

/// Runs `compute` on the widened operand along one dimension, and keeps the operand's type.
Tensor along(const Tensor& x, int dim, FunctionRef<Tensor(const Tensor&, const Dims&)> compute) {
  if (x.numel() == 0) return x;
  return reshape(widened(at_least_1d(x), [&](const Tensor& v) { return compute(v, {wrap_dim(dim, x.rank())}); }),
                 x.sizes());
}

Tensor softmax(const Tensor& x, int dim, bool zero_masked_rows) {
  return along(x, dim, [&](const Tensor& v, const Dims& dims) {
    return call_primitive(Prim::softmax, {v}, {as_shape(dims), zero_masked_rows});
  });
}

Tensor log_softmax(const Tensor& x, int dim, bool half_to_float) {
  return along(half_to_float ? widen(x) : x, dim, [](const Tensor& v, const Dims& dims) {
    if (is_equal(product(pick(v.sizes(), dims)), 0)) return v;
    const Tensor shifted = v - reduce(v, dims, "max");
    return shifted - log(reduce(exp(shifted), dims, "sum"));
  });
}

void define_totals(Registry& ops) {
  for (const std::string kind : {"sum", "mean", "prod"}) {
    ops.composite(fmt::format("aten::{}(Tensor self, *, ScalarType? dtype=None) -> Tensor", kind),
                  [kind](const Tensor& x, MaybeDType dtype) { return total(kind, x, std::nullopt, false, dtype); });
    if (kind == "mean") continue;
    ops.composite(fmt::format("aten::cum{}(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor", kind),
                  [kind](const Tensor& x, int dim, MaybeDType dtype) {
                    return along(accumulated(x, dtype), dim, [&](const Tensor& v, const Dims& dims) {
                      return call_primitive(Prim::scan, {v}, {as_shape(dims), kind});
                    });
                  });
  }
  ops.composite(
      "aten::sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
      [](const Tensor& x, const MaybeDims& dims, bool keep, MaybeDType dtype) {
        return total("sum", x, dims, keep, dtype);
      });
  ops.composite("aten::mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
                [](const Tensor& x, const MaybeDims& dims, bool keep, MaybeDType dtype) {
                  return total("mean", x, dims, keep, dtype);
                });
  ops.composite(
      "aten::prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
      [](const Tensor& x, int dim, bool keep, MaybeDType dtype) { return total("prod", x, Dims{dim}, keep, dtype); });
}

void define_extremes(Registry& ops, const std::string& kind) {
  ops.composite(fmt::format("aten::{}(Tensor self) -> Tensor", kind),
                [kind](const Tensor& x) { return reduce_by(kind, x, std::nullopt, false); });
  ops.composite(fmt::format("aten::a{}(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor", kind),
                [kind](const Tensor& x, const Dims& dims, bool keep) { return reduce_by(kind, x, dims, keep); });
  ops.composite(fmt::format("aten::arg{}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor", kind),
                [kind](const Tensor& x, std::optional<int> dim, bool keep) {
                  return reduce_by("arg" + kind, x, dim ? Dims{*dim} : Dims{}, keep);
                });
  ops.composite(
      fmt::format("aten::{}.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)", kind),
      [kind](const Tensor& x, int dim, bool keep) {
        return Tensors{reduce_by(kind, x, Dims{dim}, keep), reduce_by("arg" + kind, x, Dims{dim}, keep)};
      });
}

void define_quantifier(Registry& ops, std::string_view name) {
  const bool needs_all = name == "all";
  ops.composite(fmt::format("aten::{}(Tensor self) -> Tensor", name),
                [=](const Tensor& x) { return quantify(needs_all, x, std::nullopt, false); });
  ops.composite(fmt::format("aten::{}.dim(Tensor self, int dim, bool keepdim=False) -> Tensor", name),
                [=](const Tensor& x, int dim, bool keep) { return quantify(needs_all, x, Dims{dim}, keep); });
  ops.composite(fmt::format("aten::{}.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor", name),
                [=](const Tensor& x, const MaybeDims& dims, bool keep) { return quantify(needs_all, x, dims, keep); });
}

void define_spread(Registry& ops, std::string_view name, double exponent) {
  const auto spread = [exponent](const Tensor& x, const MaybeDims& dims, std::optional<double> correction, bool keep) {
    return cast(power(variance(x, dims, correction, keep), exponent), x.dtype());
  };
  constexpr std::string_view arguments =
      "correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)";
  ops.composite(fmt::format("aten::{}.{} -> Tensor", name, arguments), spread);
  ops.composite(fmt::format("aten::{}_mean.{} -> (Tensor, Tensor)", name, arguments),
                [spread](const Tensor& x, const MaybeDims& dims, std::optional<double> correction, bool keep) {
                  return Tensors{spread(x, dims, correction, keep), reduce_by("mean", x, dims, keep)};
                });
}

}  // namespace

void define_reductions(Registry& ops) {
  define_totals(ops);
  define_extremes(ops, "max");
  define_extremes(ops, "min");
  ops.composite("aten::aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)",
                [](const Tensor& x, std::optional<int> dim, bool keep) {
                  const Dims dims = dim ? Dims{*dim} : Dims{};
                  return Tensors{reduce_by("min", x, dims, keep), reduce_by("max", x, dims, keep)};
                });
  ops.composite("aten::nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
                sum_of_numbers);
  ops.composite("aten::count_nonzero.dim_IntList(Tensor self, int[] dim) -> Tensor", count_nonzero);
  ops.composite("aten::count_nonzero(Tensor self, int? dim=None) -> Tensor",
                [](const Tensor& x, std::optional<int> dim) { return count_nonzero(x, dim ? Dims{*dim} : Dims{}); });
  define_quantifier(ops, "any");
  define_quantifier(ops, "all");
  define_spread(ops, "var", 1);
  define_spread(ops, "std", 0.5);
  ops.composite(
      "aten::linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? "
      "dtype=None) -> Tensor",
      vector_norm);
  ops.composite("aten::logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
                [](const Tensor& x, const Dims& dims, bool keep) {
                  const DType dtype = floating(x.dtype());
                  return cast(reduction(cast(x, dtype), dims, keep, &log_sum_exp), dtype);
                });
  ops.composite(
      "aten::_softmax(Tensor self, int dim, bool half_to_float) -> Tensor",
      [](const Tensor& x, int dim, bool half_to_float) { return softmax(half_to_float ? widen(x) : x, dim, false); });
  ops.composite("aten::_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
                [](const Tensor& x, int dim, MaybeDType dtype) {
                  return softmax(cast(x, dtype.value_or(x.dtype())), dim, true);
                });
  ops.composite("aten::_log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor", log_softmax);
}

}  // namespace fusee
