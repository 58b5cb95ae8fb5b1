#pragma once

#include <map>
#include <string>

#include "core/weight_note.h"
#include "graph/graph.h"
#include "graph/target.h"
#include "passes/freeze/calibrated_weight.h"

namespace fusee {

struct Freezing {
  /// The inputs that keep their values from call to call.
  std::vector<size_t> inputs;
  /// The name of a WeightFormat. If empty, weights keep their precision.
  std::string format;
  /// Inputs that keep their precision all the same: buffers and other constants, and those that the user has named.
  std::vector<size_t> non_parameters;
  std::vector<size_t> kept_exact;
  /// By input. Only CPUs have any.
  std::map<size_t, CalibratedWeight> calibrated;
  bool spends_spare_bits = true;
};

struct FreezingSwitches {
  /// Matmuls that share their activations become one, as Q, K and V do.
  bool merges_projections = true;
  bool packs_convolutions = true;
};

/// Has matmuls read frozen weights in a packed form, from new inputs that `graph.packings` describes. Returns the
/// number of matmuls that it replaced.
/// With a format, it adds to `notes` what became of each weight.
int freeze_weights(Graph& graph, const Freezing& freezing, const Target& target, const FreezingSwitches& switches,
                   std::vector<WeightNote>& notes);

}  // namespace fusee
