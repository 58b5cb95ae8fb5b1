#include "dispatch/complex_tensors.h"

#include <algorithm>

#include "dispatch/alias.h"

namespace fusee {

Tensor as_pairs(Tensor tensor) {
  if (is_complex(tensor.dtype())) tensor.type = pair_type(std::move(tensor.type));
  return tensor;
}

Tensor from_pairs(Tensor pairs, DType dtype) {
  if (!is_complex(dtype)) return pairs;
  pairs.type.dtype = dtype;
  pairs.type.sizes.pop_back();
  return pairs;
}

bool is_negated(const Tensor& tensor) { return tensor.alias && std::ranges::any_of(tensor.alias->steps, negates); }

Tensor complex_number(double real, double imaginary) {
  const double parts[] = {real, imaginary};
  Tensor number = host_tensor({DType::c128, {}}, {reinterpret_cast<const char*>(parts), sizeof parts});
  number.is_wrapped_number = true;
  return number;
}

}  // namespace fusee
