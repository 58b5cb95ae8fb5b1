#pragma once

#include "passes/freeze/freeze_weights.h"

namespace fusee {

/// Rewrites each `convolution` as a matmul with windows of its input, or, if it is depthwise, as a sum over them.
int lower_convolution(Graph& graph);
/// The same with the pixels of all images as the matmul's rows, and the channels innermost along its depth.
int lower_gpu_convolution(Graph& graph);
/// Much the same on a CPU, for those whose weights `freeze_weights` can then pack.
int lower_frozen_convolution(Graph& graph, const Freezing& freezing, const Target& target);

bool is_depthwise(const Node& convolution);
/// The order in memory that has dimension 1 innermost.
Dims channels_last(int rank);

/// A copy, unless it lies so already. Padding stays outside that, since a kernel adds it for nothing.
Node* with_channels_last(Graph& graph, Node* x);

}  // namespace fusee
