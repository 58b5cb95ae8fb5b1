// Records a call of one of PyTorch's operators, which has run on fake tensors, as a call of one of ours.
#pragma once

#include <nanobind/nanobind.h>

namespace fusee::python {

void bind_operator_calls(nanobind::module_& module);

}  // namespace fusee::python
