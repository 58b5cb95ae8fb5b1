#pragma once

#include "graph/graph.h"

namespace fusee {

/// Where only a slice of a value is read, or one row of each sequence, computes only those rows, as far back as nothing
/// else needs the others. That is all but the keys and values of a classifier's last layer.
int skip_dead_rows(Graph& graph);

}  // namespace fusee
