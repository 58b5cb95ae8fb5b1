#pragma once

#include "graph/graph.h"

namespace fusee {

/// Narrows each write-back of a mutated input to the parts that changed, and moves it up to where they are computed.
/// A long chain of writes into any other value gets a buffer of its own, and is done in place too.
int reinplace(Graph& graph);

}  // namespace fusee
