#pragma once

#include "graph/graph.h"
#include "kernel/ir/builder.h"

namespace fusee::kernel {

/// How a row's elements are folded into one of a fused group's statistics. For a norm, that is its factor.
struct RowStatistic {
  const Node& node;

  Value identity(Builder& out) const;
  Value term(Value element) const;
  Value combine(Value a, Value b) const;
  Value finish(Value total) const;
};

}  // namespace fusee::kernel
