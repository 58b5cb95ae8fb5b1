#pragma once

#include "graph/graph.h"
#include "graph/target.h"

namespace fusee {

/// Cuts long reductions with few results into chunks that threads can share. The chunks have a fixed size, so the bits
/// do not depend on the number of threads.
///
/// On a CPU, it also cuts reductions across rows, such as the pooling of an image with its channels innermost, so that
/// a task reads a band of whole rows. A group norm of such an image becomes two of those reductions.
/// Layouts must have been chosen.
int split_reductions(Graph& graph, const Target& target);

}  // namespace fusee
