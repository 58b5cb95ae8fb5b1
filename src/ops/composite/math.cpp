// Composites of arithmetic and statistics.

#include <algorithm>
#include <numbers>

#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;

Tensor differences(Tensor x, int count, int dim, const MaybeTensor& before, const MaybeTensor& after) {
  constexpr int most_rounds = 1000;
  require<Unsupported>(count <= most_rounds, "diff takes at most {} rounds", most_rounds);
  if (count > 0 && before) x = aten("cat", Tensors{*before, x}, dim);
  if (count > 0 && after) x = aten("cat", Tensors{x, *after}, dim);
  for (int round = 0; round < count; ++round)
    x = aten(x.dtype() == DType::boolean ? "logical_xor" : "sub.Tensor", aten("slice.Tensor", x, dim, 1),
             aten("slice.Tensor", x, dim, 0, -1));
  return x;
}

Tensor is_finite(const Tensor& x) {
  return is_float(x.dtype()) ? less(abs(widen(x)), infinity) : full({DType::boolean, x.sizes()}, true);
}

Tensor is_close(const Tensor& a, const Tensor& b, double relative, double absolute, bool nans_equal) {
  Tensor close = aten("eq.Tensor", a, b);
  if (nans_equal) close = close | (aten("isnan", a) & aten("isnan", b));
  if (relative == 0 && absolute == 0) return close;
  const Tensor other = cast(b, floating(b.dtype()));
  const Tensor error = aten("abs", aten("sub.Tensor", cast(a, other.dtype()), other));
  const Tensor allowed = aten("add.Tensor", aten("abs", aten("mul.Tensor", other, relative)), absolute);
  return close | (is_finite(error) & aten("le.Tensor", error, allowed));
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, int dim, double eps) {
  const Type type{floating(result_type({a, b})), broadcast_shapes(a.sizes(), b.sizes())};
  const auto unit = [&](const Tensor& x) {
    const Tensor whole = full(type, x);
    return aten("div.Tensor", whole, aten("clamp_min", aten("linalg_vector_norm", whole, 2, Dims{dim}, true), eps));
  };
  return aten("sum.dim_IntList", aten("mul.Tensor", unit(a), unit(b)), Dims{dim});
}

void define_spreads(Registry& ops, const std::string& name) {
  const std::string results = name.ends_with("mean") ? "(Tensor, Tensor)" : "Tensor";
  const auto kernel = [name](const Operator&, KeySet, Stack& arguments) {
    if (arguments.size() == 2) arguments = {arguments[0], {}, arguments[1], false};
    arguments[2] = unbox<bool>(arguments[2]) ? 1 : 0;
    return call_aten(name + ".correction", arguments);
  };
  for (const char* form :
       {"(Tensor self, bool unbiased=True)", ".dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)"})
    ops.implement(ops.define(fmt::format("aten::{}{} -> {}", name, form, results)), Key::composite, kernel);
}

Tensor choose(const Tensor& condition, const Operand& a, const Operand& b) {
  const DType dtype = result_type({a, b});
  const auto as_tensor = [&](const Operand& x) {
    return x.tensor() != nullptr ? *x.tensor() : full({dtype, {}}, fitting(x, dtype));
  };
  return aten("where.self", condition, as_tensor(a), as_tensor(b));
}

}  // namespace

void define_math_composites(Registry& ops) {
  for (const char* name : {"var", "std", "var_mean", "std_mean"}) define_spreads(ops, name);
  for (const char* form : {"ScalarSelf(Tensor condition, Scalar self, Tensor other)",
                           "ScalarOther(Tensor condition, Tensor self, Scalar other)",
                           "Scalar(Tensor condition, Scalar self, Scalar other)"})
    ops.composite(fmt::format("aten::where.{} -> Tensor", form), choose);
  ops.composite("aten::square(Tensor self) -> Tensor", [](const Tensor& x) { return aten("pow.Tensor_Scalar", x, 2); });
  ops.composite("aten::isfinite(Tensor self) -> Tensor", is_finite);
  ops.composite(
      "aten::isclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, bool equal_nan=False) -> Tensor",
      is_close);
  ops.composite("aten::diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor",
                differences);
  ops.composite("aten::special_ndtr(Tensor self) -> Tensor", [](const Tensor& x) {
    return aten("mul.Tensor", aten("add.Tensor", aten("erf", aten("mul.Tensor", x, std::numbers::sqrt2 / 2)), 1), 0.5);
  });
  ops.composite("aten::nanmean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor",
                [](Any x, Any dims, Any keeps, Any dtype) {
                  return aten("div.Tensor", aten("nansum", x, dims, keeps, dtype),
                              aten("sum.dim_IntList", ~aten("isnan", x), dims, keeps));
                });
  for (const char* form : {"Tensor_Tensor(Tensor self, Tensor exponent)", "Tensor_Scalar(Tensor self, Scalar exponent)",
                           "Scalar(Scalar self, Tensor exponent)"})
    ops.composite(fmt::format("aten::float_power.{} -> Tensor", form),
                  [](const Operand& base, const Operand& exponent) {
                    const Tensors wide = promoted({base, exponent}, DType::f64);
                    return libm("pow", wide[0], wide[1]);
                  });
  ops.composite("aten::isreal(Tensor self) -> Tensor",
                [](const Tensor& x) { return full({DType::boolean, x.sizes()}, true); });
  ops.composite("aten::msort(Tensor self) -> Tensor", [](Any x) { return aten("sort", x, 0); });
  ops.composite("aten::cosine_similarity(Tensor x1, Tensor x2, int dim=1, float eps=1e-08) -> Tensor",
                cosine_similarity);
  ops.composite(
      "aten::pairwise_distance(Tensor x1, Tensor x2, float p=2., float eps=1e-06, bool keepdim=False) -> Tensor",
      [](Any a, Any b, Any order, Any eps, Any keeps) {
        return aten("linalg_vector_norm", aten("add.Tensor", aten("sub.Tensor", a, b), eps), order, Dims{-1}, keeps);
      });
  ops.composite("aten::cdist(Tensor x1, Tensor x2, float p=2., int? compute_mode=None) -> Tensor",
                [](Any a, Any b, Any order, Any mode) { return aten("_cdist_forward", a, b, order, mode); });
  ops.composite("aten::cross(Tensor self, Tensor other, int? dim=None) -> Tensor",
                [](const Tensor& a, Any b, std::optional<int> dim) {
                  return aten("linalg_cross", a, b,
                              dim.value_or(static_cast<int>(std::ranges::find(a.sizes(), Sym(3)) - a.sizes().begin())));
                });
}

}  // namespace fusee
