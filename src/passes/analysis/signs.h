#pragma once

#include "graph/graph.h"

namespace fusee {

/// Whether a few steps back from a value prove that none of its elements is below zero, as after a ReLU. They may be
/// NaN.
bool is_never_negative(const Node& node);

}  // namespace fusee
