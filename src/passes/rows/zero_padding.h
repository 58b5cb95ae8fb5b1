#pragma once

#include "graph/graph.h"

namespace fusee {

/// For `skip_padding`: makes each result zero at the positions that its own tokens' masks hide.
int zero_padding(Graph& graph);

}  // namespace fusee
