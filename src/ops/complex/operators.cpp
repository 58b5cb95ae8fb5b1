// The operators that make, view and measure complex numbers.

#include "ops/operators.h"

#include "dispatch/complex_tensors.h"
#include "ops/arithmetic.h"
#include "ops/complex/complex_key.h"
#include "ops/complex/parts.h"
#include "ops/composite/composites.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor view_as_complex(const Tensor& pairs) {
  require(pairs.rank() > 0, "view_as_complex needs a last dimension of size 2");
  return from_pairs(reshape(pairs, with_size(pairs.sizes(), pairs.rank() - 1, 2)), complex_type(pairs.dtype()));
}

/// The bytes go through rows of reals.
Tensor view_as(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const Tensor rows = at_least_1d(x);
  const int last = rows.rank() - 1;
  const Tensor reals =
      is_complex(x.dtype()) ? reshape(as_pairs(rows), with_size(rows.sizes(), last, 2 * rows.size(last))) : rows;
  Tensor result = aten("view.dtype", reals, part_type(dtype));
  if (is_complex(dtype))
    result = from_pairs(
        reshape(result, pair_type({dtype, with_size(result.sizes(), last, result.size(last) / 2)}).sizes), dtype);
  return x.rank() == 0 ? reshape(result, {}) : result;
}

Tensor direction(const Tensor& x) {
  const Parts z = parts_of(x);
  const Tensor size = magnitude(z);
  return where(equal(size, 0), 0, joined({z.re / size, z.im / size}));
}

Tensor vector_norm(const Tensor& x, Any order, Any dims, Any keeps, std::optional<DType> dtype) {
  return aten("linalg_vector_norm", magnitude(parts_of(cast(x, dtype.value_or(x.dtype())))), order, dims, keeps);
}

Tensor variance(const Tensor& x, Any dims, Any correction, Any keeps) {
  const Parts z = parts_of(x);
  return aten("var.correction", z.re, dims, correction, keeps) + aten("var.correction", z.im, dims, correction, keeps);
}

Tensor deviation(const Tensor& x, Any dims, Any correction, Any keeps) {
  return sqrt(variance(x, dims, correction, keeps));
}

template <Tensor (*spread)(const Tensor&, Any, Any, Any)>
Tensors with_mean(const Tensor& x, Any dims, Any correction, Any keeps) {
  return {spread(x, dims, correction, keeps), aten("mean.dim", x, dims, keeps)};
}

void define_complex_views(Registry& ops) {
  const auto define = [&](std::string_view name, Tensor (*view)(const Tensor&)) {
    ops.composite(fmt::format("aten::{}(Tensor(a) self) -> Tensor(a)", name), view);
    ops.composite(fmt::format("aten::{}_copy(Tensor self) -> Tensor", name), view);
  };
  define("view_as_real", [](const Tensor& z) { return as_pairs(z); });
  define("view_as_complex", view_as_complex);
  define("_conj", conjugate);
  define("_neg_view", [](const Tensor& x) { return from_pairs(-as_pairs(x), x.dtype()); });
}

void define_own_kernels(Registry& ops) {
  const auto implement = [&](std::string_view name, auto function) {
    ops.implement_typed(ops.at(fmt::format("aten::{}", name)), Key::complex, function);
  };
  implement("view.dtype", view_as);
  implement("abs", [](const Tensor& z) { return magnitude(parts_of(z)); });
  implement("angle", [](const Tensor& z) { return phase(parts_of(z)); });
  implement("sgn", direction);
  implement("isnan", [](const Tensor& z) { return is_nan(z); });
  implement("isinf", [](const Tensor& x) {
    const Parts z = parts_of(x);
    return aten("isinf", z.re) | aten("isinf", z.im);
  });
  implement("vdot", [](const Tensor& a, const Tensor& b) { return aten("dot", conjugate(a), b); });
  implement("linalg_vector_norm", vector_norm);
  implement("var.correction", variance);
  implement("std.correction", deviation);
  implement("var_mean.correction", with_mean<variance>);
  implement("std_mean.correction", with_mean<deviation>);
}

}  // namespace

void define_complex(Registry& ops) {
  define_complex_views(ops);
  ops.composite("aten::_conj_physical(Tensor self) -> Tensor", conjugate);
  ops.composite("aten::complex(Tensor real, Tensor imag) -> Tensor",
                [](const Tensor& re, const Tensor& im) { return joined({re, im}); });
  ops.composite("aten::polar(Tensor abs, Tensor angle) -> Tensor", [](const Tensor& size, const Tensor& angle) {
    return joined({size * libm("cos", angle), size * libm("sin", angle)});
  });
  define_own_kernels(ops);
}

}  // namespace fusee
