#pragma once

#include <vector>

#include "dispatch/tensor.h"

namespace fusee {

class Operator;
struct Value;

/// Calls `prim::<op>` through the dispatcher. Traced operands give a node, host tensors a host tensor, and meta tensors
/// only a type. A source has no operands, so it is traced if this thread is tracing, and else computed.
Tensor call_primitive(Prim op, std::vector<Tensor> operands, Attributes attributes = {});

/// Whether primitives can run on host tensors, that is, whether they have their CPU kernel.
bool can_run_primitives();

/// A boxed call of a `prim::` operator, taken apart.
struct PrimitiveCall {
  Prim op;
  std::vector<Tensor> operands;
  Attributes attributes;
};

PrimitiveCall unbox_primitive_call(const Operator& op, const std::vector<Value>& arguments);

}  // namespace fusee
