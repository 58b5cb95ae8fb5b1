// Images, and the matrices of their windows that convolutions are lowered to.
#pragma once

#include "graph/graph.h"

namespace fusee {

/// The sizes that a reshape merged into `dim`, outermost first. For the depth of windows they are the taps, and then
/// the channels. A dimension that was not merged is its only part.
Shape parts_of_dim(const Node& node, int dim);

/// The order in memory that has dimension 1 innermost.
Dims channels_last(int rank);
/// The strides of a value without gaps whose dimensions lie in this order, the outermost first.
Shape strides_in_order(const Shape& sizes, const Dims& order);

/// The example's batch of images. One that may vary is recorded as 2 when it is 1, which is the likelier.
inline int64_t likely_batch(const Sym& batch) { return !batch.is_constant() && batch.hint() == 2 ? 1 : batch.hint(); }

/// Whether a chain of views has windows in it.
bool has_windows(const Node* node);

/// Whether a node puts a value into a larger one that holds a single number.
inline bool is_padding(const Node& node) {
  return node.op == Prim::slice_scatter && node.operands[0]->op == Prim::full;
}
/// Whether it puts zeros around an image of [batch, channels, pixels...].
bool pads_image(const Node& node);

/// The windows, strides and padding between such an image and the rows of a convolution's matmul, the last first. It is
/// empty unless each row is whole pixels of such views.
std::vector<const Node*> views_of_image(const Node& rows);

/// Where an element of such an image lies in the matrix of its pixels by its channels.
Index pixel_in_matrix(const Index& index, const Shape& sizes);

}  // namespace fusee
