#pragma once

#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// Divides the activations of each calibrated layer by its factors, and multiplies its weights by them, as AWQ and
/// SmoothQuant do. That changes no product, but moves the rounding error away from the channels that matter most.
int rescale_channels(Graph& graph, const Freezing& freezing);

}  // namespace fusee
