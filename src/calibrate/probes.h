// Variations of a model's graph that tell calibration what goes on inside it. All their outputs are row-major f32.
#pragma once

#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// A copy in which each value is computed once. The results that were floats already come first.
Graph with_results_in_f32(const Graph& graph);

struct ProbedLayer {
  /// As in `Layer`.
  size_t source = 0;
  int64_t channels = 0;
  /// The first of the probed layers that read the same activations.
  size_t leader = 0;
  Sym flops;
};

/// Adds two outputs for each layer whose source `is_probed`, with a number for each input channel: the sum of the
/// activations' squares, and the channel's share in the squares of the outputs' weights.
std::vector<ProbedLayer> add_statistics(Graph& graph, const Freezing& freezing, FunctionRef<bool(size_t)> is_probed);

/// Adds an output for each of these inputs, which is 1 if that holds NaN and else 0.
void add_nan_checks(Graph& graph, const std::vector<size_t>& inputs);

/// Lets a call choose which layers are quantised. `gates` has a gate's number for each layer's source. The graph gets
/// a second input for each frozen one, from which the exact layers read, and then a bool for each gate.
void add_gates(Graph& graph, const Freezing& freezing, const std::map<size_t, size_t>& gates, size_t gate_count);

}  // namespace fusee
