// Composites of conjugates and parts, which take real tensors too.

#include "dispatch/complex_tensors.h"
#include "ops/arithmetic.h"
#include "ops/complex/parts.h"
#include "ops/composite/composites.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor adjoint(const Tensor& x) { return conjugate(transpose(x, -2, -1)); }

/// Eager copies a tensor that is conjugated or negated lazily, and gives any other itself.
Tensor resolved(const Tensor& x) { return is_negated(x) ? aten("clone", x) : x; }

}  // namespace

void define_complex_composites(Registry& ops) {
  for (const auto& [name, view] : {std::pair{"conj", &conjugate},
                                   {"real", &real_view},
                                   {"imag", &imaginary_view},
                                   {"mH", &adjoint},
                                   {"matrix_H", &adjoint}})
    ops.composite(fmt::format("aten::{}(Tensor(a) self) -> Tensor(a)", name), view);
  for (const char* name : {"resolve_conj", "resolve_neg"})
    ops.implement_typed(ops.define(fmt::format("aten::{}(Tensor(a) self) -> Tensor(a)", name)), Key::functionalize,
                        resolved);
  ops.implement_typed(ops.define("aten::conj_physical(Tensor self) -> Tensor"), Key::functionalize,
                      [](const Tensor& x) { return is_complex(x.dtype()) ? aten("_conj_physical", x) : x; });
  ops.implement_typed(ops.at("aten::isreal"), Key::complex, [](const Tensor& z) { return equal(parts_of(z).im, 0); });
  ops.implement_typed(ops.at("aten::isfinite"), Key::complex, [](const Tensor& x) {
    const Parts z = parts_of(x);
    return aten("isfinite", z.re) & aten("isfinite", z.im);
  });
  ops.implement_typed(ops.at("aten::linalg_vecdot"), Key::complex, [](const Tensor& a, Any b, int dim) {
    return aten("sum.dim_IntList", aten("mul.Tensor", conjugate(a), b), Dims{dim});
  });
}

}  // namespace fusee
