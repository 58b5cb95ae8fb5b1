// Exponentials, logarithms, powers and hyperbolic functions for a CPU's vectors, as C defines them.
#pragma once

#include "kernel/ir/floats.h"

namespace fusee::kernel {

Value exponential(Value x);
/// Its error does not grow with the argument, whose low word it takes in.
Value exponential(const DoubleWord& x);
/// For x <= 0. Results too small to be normal numbers become 0.
Value flushing_exponential(Value x);
/// In f32, to four digits. It flushes likewise, and unless `x` may be positive, it saves the test for overflow.
Value rough_exponential(Value x, bool may_be_positive);
Value exp2(Value x);
Value expm1(Value x);

Value log(Value x);
Value log2(Value x);
Value log10(Value x);
Value log1p(Value x);
Value pow(Value x, Value y);

Value sinh(Value x);
Value cosh(Value x);
Value tanh(Value x);
Value asinh(Value x);
Value acosh(Value x);
Value atanh(Value x);

}  // namespace fusee::kernel
