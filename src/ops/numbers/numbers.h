// Python's numbers as a model computes with them. All of this needs a TraceScope.
#pragma once

#include "dispatch/value.h"
#include "ops/numbers/scaling.h"

namespace fusee {

/// A bool, an int or a float that may depend on sizes or on data.
struct Number {
  Number(Sym integer) : exact(std::move(integer)), example(static_cast<double>(exact->hint())) {}
  explicit Number(double real);
  /// The one element of a tensor.
  explicit Number(const Tensor& data);
  /// True wherever `margin >= 0`.
  static Number truth(const Sym& margin);

  /// bool, i64 or f64.
  DType dtype = DType::i64;
  /// An integer's value, a bool's margin, or a float's numerator.
  std::optional<Sym> exact;
  int64_t denominator = 1;
  /// The float is only the one nearest to that fraction, so it has the same floor, but arithmetic on it may differ.
  bool is_rounded = false;
  /// For a float that is an integer times or over a constant, which can be rounded for all sizes.
  std::optional<ScaledSize> scaled;
  /// Missing if it depends on data.
  std::optional<double> example;
  /// What a float is computed from, and the float itself unless there is nothing.
  Shape sizes;
  std::optional<Tensor> computed;
};

/// Whether it is a function on numbers by one of its names in Python or SymPy, such as "_operator.add" or "FloorDiv".
bool is_arithmetic(std::string_view function);
/// What cannot be said in terms of the sizes fixes them, with a guard.
Number calculate(std::string_view function, const std::vector<Number>& operands);

/// A tensor of rank 0.
Tensor tensor_of(const Number& number);
/// As an operator's argument. A float that varies becomes a tensor, unless `fixes` has a guard hold it instead.
Value value_of(const Number& number, bool fixes);
/// Throws Unsupported unless it is an int or a bool that follows from the sizes.
Sym integer_of(const Number& number);
/// Of its truth.
Sym margin_of(const Number& number);

}  // namespace fusee
