// What the special functions share. Most are computed in f64, whose spare digits absorb the cancellation in a series.
#pragma once

#include "dispatch/registry.h"

namespace fusee {

/// Computes in f64, and rounds to the dtype of `x`, or to the default one if `x` has integers.
Tensor in_double(const Tensor& x, FunctionRef<Tensor(const Tensor&)> compute);
/// The lowest power comes first.
Tensor polynomial(const Tensor& x, const std::vector<double>& coefficients);
/// A power series that starts with 1, and whose `k`-th coefficient is `ratio(k)` times the one before.
Tensor series(const Tensor& x, int terms, FunctionRef<double(double)> ratio);

/// Defines `aten::<name>` as `function` in f64. `parameter` is the operand's name in the schema.
void define_in_double(Registry& ops, std::string_view name, Tensor (*function)(const Tensor&),
                      std::string_view parameter = "self");

void define_gamma(Registry& ops);
void define_bessel(Registry& ops);
void define_polynomials(Registry& ops);

}  // namespace fusee
