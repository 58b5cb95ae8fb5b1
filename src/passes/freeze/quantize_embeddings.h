#pragma once

#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// Has lookups in large frozen tables read bytes with scales, from new inputs that `graph.packings` describes. Adds to
/// `notes` what became of each table, and returns the number of lookups that it replaced.
int quantize_embeddings(Graph& graph, const Freezing& freezing, std::vector<WeightNote>& notes);

}  // namespace fusee
