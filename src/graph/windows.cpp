#include "graph/windows.h"

#include <algorithm>

namespace fusee {

Shape parts_of_dim(const Node& node, int dim) {
  if (node.op == Prim::permute) return parts_of_dim(*node.operands[0], node.dims()[dim]);
  if (node.op != Prim::reshape) return {node.sizes()[dim]};
  const Node& source = *node.operands[0];
  for (const ReshapeGroup& group : reshape_groups(source.sizes(), node.sizes())) {
    if (group.to != Dims{dim} || group.from.empty()) continue;
    Shape parts;
    for (const int from : group.from) std::ranges::copy(parts_of_dim(source, from), std::back_inserter(parts));
    return parts;
  }
  return {node.sizes()[dim]};
}

Dims channels_last(int rank) {
  Dims order = all_dims(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Shape strides_in_order(const Shape& sizes, const Dims& order) {
  return pick(contiguous_strides(pick(sizes, order)), inverse_permutation(order));
}

bool pads_image(const Node& node) {
  return is_padding(node) && node.dim() >= 2 && node.step() == 1 && node.operands[0]->number() == 0.0;
}

std::vector<const Node*> views_of_image(const Node& rows) {
  if (rows.op != Prim::reshape) return {};
  const Node& turned = *rows.operands[0];
  if (turned.op != Prim::permute || turned.rank() < 3 || turned.dims() != channels_last(turned.rank()) ||
      rows.sizes().back() % turned.sizes().back() != 0)
    return {};
  std::vector<const Node*> views;
  for (const Node* view = turned.operands[0];
       pads_image(*view) || ((view->op == Prim::window || view->op == Prim::slice) && view->dim() >= 2);
       view = view->operands.back())
    views.push_back(view);
  return views;
}

Index pixel_in_matrix(const Index& index, const Shape& sizes) {
  Sym pixel = index[0];
  for (size_t dim = 2; dim < sizes.size(); ++dim) pixel = pixel * sizes[dim] + index[dim];
  return {pixel, index[1]};
}

bool has_windows(const Node* node) {
  while (node->is(Family::view) && node->op != Prim::window) node = node->operands[0];
  return node->op == Prim::window;
}

}  // namespace fusee
