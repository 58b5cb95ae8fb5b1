// How a CPU's product with integer weights cuts its depth into cells, for the activations and for the weights.
#pragma once

#include "dispatch/value.h"
#include "graph/graph.h"
#include "graph/target.h"
#include "graph/weight_format.h"

namespace fusee {

struct CellLayout {
  /// The depth is runs of so many values, each in cells of its own: a window's pixels, or else all of it.
  int64_t run = 0;
  int cell = 0;
  bool rotates = false;
};

/// Whether these rows are windows over pixels that are too small for a cell each.
bool has_few_channels(const Node& rows);

/// `rows` is the left operand of a matmul. Only `cell` depends on the target, and the weights do not depend on that.
CellLayout choose_cells(const Node& rows, const WeightFormat& format, const Target& target, bool is_convolution);

/// The matrix `rows` as cells. An image is quantised once, and its windows are views of that.
Node* in_cells(Graph& graph, Node* rows, const CellLayout& layout, const WeightFormat& format);

/// Pads and rotates weights [columns, depth] as the activations are.
Tensor weights_for_cells(const Tensor& matrix, const CellLayout& layout);
/// The way back, along the last dimension, for a depth of one run.
Tensor weights_from_cells(const Tensor& weights, const CellLayout& layout);

}  // namespace fusee
