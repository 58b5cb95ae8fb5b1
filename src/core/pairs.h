// Graphs and programs hold a complex tensor as pairs of reals: a last dimension of 2 has the real and imaginary parts.
#pragma once

#include "core/shape.h"

namespace fusee {

/// The type that holds a tensor of this type. A real one stays.
inline Type pair_type(Type type) {
  if (is_complex(type.dtype)) type.sizes.emplace_back(2);
  return {part_type(type.dtype), std::move(type.sizes)};
}

/// The strides of those pairs, from the strides of a tensor of `dtype`.
template <class Integer>
std::vector<Integer> pair_strides(DType dtype, std::vector<Integer> strides) {
  if (!is_complex(dtype)) return strides;
  for (Integer& stride : strides) stride = stride * 2;
  strides.emplace_back(1);
  return strides;
}

}  // namespace fusee
