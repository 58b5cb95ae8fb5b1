#include "passes/lower_convolution.h"

#include <algorithm>

#include "graph/rewrite.h"

namespace fusee {
namespace {

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Node* lowered(Graph& graph, const Node& convolution) {
  Node* weight = convolution.operands[1];
  const int spatial = convolution.rank() - 2;
  const Shape pixels(convolution.sizes().begin() + 2, convolution.sizes().end());
  const Shape taps(weight->sizes().begin() + 2, weight->sizes().end());
  const Sym& batch = convolution.sizes()[0];
  const Sym& groups = convolution.sym(2);
  const Sym& channels = weight->sizes()[1];
  const Sym filters = weight->sizes()[0] / groups;

  Node* windows = convolution.operands[0];
  for (int i = 0; i < spatial; ++i) {
    const Sym& stride = convolution.shape(0)[i];
    if (taps[i] != 1) {
      windows = graph.add(Prim::window, {windows}, {Sym(i + 2), pixels[i], stride, taps[i], convolution.shape(1)[i]});
    } else if (stride != 1) {
      windows = graph.add(Prim::slice, {windows}, {Sym(i + 2), Sym(0), pixels[i], stride});
    }
  }
  windows = graph.reshape(windows, joined(joined({batch, groups, channels}, pixels), taps));

  if (channels == 1 && groups != 1) {
    const Shape all = joined(joined({batch, groups, filters}, pixels), taps);
    weight = graph.reshape(weight, joined(joined({1, groups, filters}, Shape(spatial, 1)), taps));
    Node* products =
        graph.add(Prim::mul, {graph.add(Prim::expand, {windows}, {all}), graph.add(Prim::expand, {weight}, {all})});
    const Dims dims = all_dims(products->rank());
    return graph.add(Prim::reduce, {products}, {Shape(dims.end() - spatial, dims.end()), std::string("sum")});
  }

  Dims taps_first = all_dims(windows->rank());
  std::rotate(taps_first.begin() + 3, taps_first.begin() + 3 + spatial, taps_first.end());
  const Sym depth = channels * product(taps);
  Node* columns = graph.reshape(graph.permute(windows, taps_first), {batch, groups, depth, product(pixels)});
  Node* rows = graph.add(Prim::expand, {graph.reshape(weight, {1, groups, filters, depth})},
                         {Shape{batch, groups, filters, depth}});
  return graph.add(Prim::matmul, {rows, columns});
}

}  // namespace

int lower_convolution(Graph& graph) {
  return rewrite(graph, [&](Node& node) {
    return node.op == Prim::convolution ? graph.reshape(lowered(graph, node), node.sizes()) : nullptr;
  });
}

}  // namespace fusee
