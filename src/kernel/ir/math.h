#pragma once

#include <span>

#include "graph/graph.h"
#include "kernel/ir/builder.h"

namespace fusee::kernel {

/// An elementwise primitive applied to values. It never traps: faults are checked apart.
Value apply_elementwise(const Node& node, std::span<const Value> operands);

/// NaN wins.
Value maximum(Value a, Value b);
Value minimum(Value a, Value b);
/// One step of a `sum`, `prod`, `max` or `min`.
Value combine(const std::string& kind, Value a, Value b);

/// exp(x) for x <= 0, as softmax needs it. Results too small to be normal numbers may become 0.
Value exp_of_negative(Value x);

}  // namespace fusee::kernel
