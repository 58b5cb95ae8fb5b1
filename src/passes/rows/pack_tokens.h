#pragma once

#include "core/packed_batch.h"
#include "graph/graph.h"

namespace fusee {

struct PaddingReport {
  std::vector<PackedBatch> batches;
  /// Why a batch with a mask was not packed, if one was not.
  std::string obstacle;
};

/// Where a batch's padded rows reach no result, lays its other tokens end to end and computes only those. The graph
/// then reads their number from the masks, and so has to be split into a module.
int pack_tokens(Graph& graph, PaddingReport& report);

}  // namespace fusee
