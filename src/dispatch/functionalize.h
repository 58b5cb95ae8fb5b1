#pragma once

#include "dispatch/registry.h"

namespace fusee {

/// The fallback of the Functionalize key: below it, every operator is a pure function of values. By the schema, results
/// get storage of their own or become views of the first argument. An operator that writes gives the new contents
/// first.
Value functionalize(const Operator& op, KeySet keys, Stack& arguments);

/// Puts `value`, cast if need be, into the storage behind `target`. An operator `foo_` is `foo` and then this.
void write(const Tensor& target, const Tensor& value);

/// The present value of any tensor, as a node of this thread's trace.
Node* read(const Tensor& tensor);
/// The same as a tensor: one that later writes do not change, and one with storage of its own.
Tensor present_value(const Tensor& tensor);
Tensor in_new_storage(const Tensor& tensor);

}  // namespace fusee
