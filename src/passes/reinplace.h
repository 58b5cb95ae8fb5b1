#pragma once

#include "graph/graph.h"

namespace fusee {

/// Narrows each write-back of a mutated input to the parts that changed, and moves it up to where they are computed.
int reinplace(Graph& graph);

}  // namespace fusee
