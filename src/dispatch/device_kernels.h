#pragma once

#include "dispatch/registry.h"

namespace fusee {

struct LinkedKernel;

/// Runs a device's kernel now. If it is that of the operator's other variant, the results are allocated or copied.
Value run_device_kernel(const Choice& choice, const Operator& op, KeySet keys, Stack& arguments);

/// Has the traced program run a device's kernel. The shape rule gives the types of its results.
Value trace_device_kernel(const Choice& choice, const Operator& op, KeySet keys, Stack& arguments);

/// Copies a pure kernel's values into the host tensors that the operator writes, and returns the schema's results.
Value write_on_host(const Operator& op, Stack& arguments, Value values);

/// Adds a call of `kernel` to this thread's trace, and returns a node for each result.
std::vector<Node*> trace_linked_kernel(LinkedKernel kernel, const std::string& name, std::vector<Node*> operands,
                                       const Shape& integers, const std::vector<Type>& results);

}  // namespace fusee
