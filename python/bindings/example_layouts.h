// Questions about how fake tensors lie in memory in the traced example. Asking adds no guard.
#pragma once

#include "dispatch/tensor.h"
#include "torch_objects.h"

namespace fusee::python {

/// PyTorch has no example of a size that depends on data, and then only the ranks are compared.
bool has_sizes_of(const Tensor& value, const TorchTensor& fake);
/// Whether a stride of 0 makes several elements share one address.
bool is_expanded(const TorchTensor& fake);
/// For two tensors in one storage: whether eager would refuse to write one while it reads the other. It looks only at
/// dense tensors.
bool overlap_in_part(const TorchTensor& a, const TorchTensor& b);
/// None stands for a size that depends on data.
nb::list example_sizes(const TorchTensor& fake);

}  // namespace fusee::python
