// Complex tensors as their real and imaginary parts, and arithmetic on those.
#pragma once

#include "dispatch/value.h"

namespace fusee {

/// Two real tensors of one type.
struct Parts {
  Tensor re;
  Tensor im;
};

/// A real tensor's imaginary part is 0.
Parts parts_of(const Tensor& z);
/// The complex tensor of these parts, which are broadcast against each other.
Tensor joined(const Parts& parts);
/// The complex dtype whose parts are of `dtype`. Throws Unsupported if there is none.
DType complex_type(DType dtype);

/// Views of `z`'s storage. A real tensor is its own conjugate and real part.
Tensor conjugate(const Tensor& z);
Tensor real_view(const Tensor& z);
Tensor imaginary_view(const Tensor& z);

/// `z` times a real number, part by part.
Tensor times_real(const Tensor& z, const Operand& factor);

Parts operator+(const Parts& a, const Parts& b);
Parts operator-(const Parts& a, const Parts& b);
Parts operator*(const Parts& a, const Parts& b);
Parts operator/(const Parts& a, const Parts& b);
Parts choose(const Tensor& condition, const Parts& a, const Parts& b);
Tensor magnitude(const Parts& z);
Tensor phase(const Parts& z);

/// A function of C's math library, by its name for doubles, on its principal branch. Throws Unsupported if there is no
/// such function here.
Parts complex_function(std::string_view name, const Parts& z);
Parts complex_power(const Parts& base, const Parts& exponent);

}  // namespace fusee
