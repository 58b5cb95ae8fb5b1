#pragma once

#include <string>
#include <vector>

#include "ops/primitives.h"

namespace fusee {

/// A constant of the graph being traced, whose elements are these numbers in row-major order.
template <class T>
Tensor constant_table(const Type& type, const std::vector<T>& numbers) {
  const std::string bytes(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(T));
  return call_primitive(Prim::constant, {}, {type.dtype, type.sizes, bytes});
}

}  // namespace fusee
