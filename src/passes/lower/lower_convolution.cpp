#include "passes/lower/lower_convolution.h"

#include <algorithm>

#include "graph/rewrite.h"
#include "graph/weight_format.h"
#include "passes/freeze/frozen_inputs.h"
#include "passes/lower/choose_layouts.h"

namespace fusee {
namespace {

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

class Convolution {
 public:
  Convolution(Graph& graph, const Node& node)
      : graph_(graph),
        node_(node),
        weight_(node.operands[1]),
        spatial_(node.rank() - 2),
        pixels_(node.sizes().begin() + 2, node.sizes().end()),
        taps_(weight_->sizes().begin() + 2, weight_->sizes().end()),
        batch_(node.sizes()[0]),
        groups_(node.groups()),
        channels_(weight_->sizes()[1]),
        filters_(weight_->sizes()[0] / groups_),
        depth_(channels_ * product(taps_)) {}

  Node* as_sum() const {
    const Shape all = joined(joined({batch_, groups_, filters_}, pixels_), taps_);
    Node* weight = graph_.reshape(weight_, joined(joined({1, groups_, filters_}, Shape(spatial_, 1)), taps_));
    Node* products = graph_.add(Prim::mul, {graph_.add(Prim::expand, {windows_of(node_.operands[0])}, {all}),
                                            graph_.add(Prim::expand, {weight}, {all})});
    const Dims dims = all_dims(products->rank());
    return graph_.add(Prim::reduce, {products}, {Shape(dims.end() - spatial_, dims.end()), std::string("sum")});
  }

  Node* with_pixels_as_columns() const {
    Node* windows = windows_of(node_.operands[0]);
    Dims taps_first = all_dims(windows->rank());
    std::rotate(taps_first.begin() + 3, taps_first.begin() + 3 + spatial_, taps_first.end());
    Node* columns = graph_.reshape(graph_.permute(windows, taps_first), {batch_, groups_, depth_, product(pixels_)});
    Node* rows = graph_.add(Prim::expand, {graph_.reshape(weight_, {1, groups_, filters_, depth_})},
                            {Shape{batch_, groups_, filters_, depth_}});
    return graph_.add(Prim::matmul, {rows, columns});
  }

  Node* with_pixels_as_rows() const {
    // A GPU moves 16 bytes at a time. Windows that slide by one pixel leave only the channels so aligned, and then both
    // operands must have those innermost, even at the price of a copy.
    constexpr int64_t widest_load = 8;
    const bool by_channels = product(taps_) != 1 && proves_multiple(channels_, widest_load);
    Node* windows = windows_of(by_channels ? with_channels_last(graph_, node_.operands[0]) : node_.operands[0]);
    Node* weight =
        by_channels ? graph_.permute(with_channels_last(graph_, weight_), channels_last(weight_->rank())) : weight_;

    Dims order = all_dims(windows->rank());
    std::swap(order[0], order[1]);
    std::rotate(order.begin() + 2, order.begin() + 3, by_channels ? order.end() : order.end() - spatial_);
    Node* rows = graph_.reshape(graph_.permute(windows, order), {groups_, batch_ * product(pixels_), depth_});
    Node* columns = graph_.permute(graph_.reshape(weight, {groups_, filters_, depth_}), {0, 2, 1});
    Node* sums =
        graph_.reshape(graph_.add(Prim::matmul, {rows, columns}), {groups_, batch_, product(pixels_), filters_});
    return graph_.permute(sums, {1, 0, 3, 2});
  }

  /// For `freeze_weights` to pack, the weights are a plain view of a matrix.
  Node* for_packed_weights() const {
    Node* windows = windows_of(with_channels_last(graph_, node_.operands[0]));
    Dims order = all_dims(windows->rank());
    std::rotate(order.begin() + 2, order.begin() + 3, order.end());
    Node* rows = graph_.reshape(graph_.permute(windows, order), {batch_ * product(pixels_), depth_});
    Node* weight = graph_.reshape(graph_.permute(weight_, channels_last(weight_->rank())), {filters_, depth_});
    Node* sums = graph_.add(Prim::matmul, {rows, graph_.permute(weight, {1, 0})});
    return graph_.permute(graph_.reshape(sums, {batch_, product(pixels_), filters_}), {0, 2, 1});
  }

 private:
  /// As [batch, groups, channels, pixels..., taps...].
  Node* windows_of(Node* x) const {
    for (int i = 0; i < spatial_; ++i) {
      const Sym& stride = node_.steps()[i];
      if (taps_[i] != 1) {
        x = graph_.add(Prim::window, {x}, {Sym(i + 2), pixels_[i], stride, taps_[i], node_.dilations()[i]});
      } else if (stride != 1) {
        x = graph_.add(Prim::slice, {x}, {Sym(i + 2), Sym(0), pixels_[i], stride});
      }
    }
    return graph_.reshape(x, joined(joined({batch_, groups_, channels_}, pixels_), taps_));
  }

  Graph& graph_;
  const Node& node_;
  Node* weight_;
  const int spatial_;
  const Shape pixels_;
  const Shape taps_;
  const Sym batch_;
  const Sym groups_;
  /// These three are per group.
  const Sym channels_;
  const Sym filters_;
  const Sym depth_;
};

constexpr auto takes_all = [](const Node&) { return true; };

int lower(Graph& graph, Node* (Convolution::*as_matmul)() const, FunctionRef<bool(const Node&)> takes) {
  return rewrite(graph, [&](Node& node) -> Node* {
    if (node.op != Prim::convolution || !takes(node)) return nullptr;
    const Convolution convolution(graph, node);
    Node* lowered = graph.reshape(is_depthwise(node) ? convolution.as_sum() : (convolution.*as_matmul)(), node.sizes());
    lowered->layout = node.layout;
    return lowered;
  });
}

}  // namespace

bool is_depthwise(const Node& convolution) {
  return convolution.operands[1]->sizes()[1] == 1 && convolution.groups() != 1;
}

Dims channels_last(int rank) {
  Dims order = all_dims(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Node* with_channels_last(Graph& graph, Node* x) {
  if (x->innermost_dim() == 1) return x;
  if (x->op == Prim::slice_scatter && x->operands[0]->op == Prim::full)
    return graph.add(x->op, {x->operands[0], with_channels_last(graph, x->operands[1])}, x->attributes);
  const Dims order = channels_last(x->rank());
  return graph.add(Prim::copy, {x}, {pick(contiguous_strides(pick(x->sizes(), order)), inverse_permutation(order))});
}

int lower_convolution(Graph& graph) { return lower(graph, &Convolution::with_pixels_as_columns, takes_all); }

int lower_gpu_convolution(Graph& graph) {
  predict_layouts(graph, takes_all);
  return lower(graph, &Convolution::with_pixels_as_rows, takes_all);
}

int lower_frozen_convolution(Graph& graph, const Freezing& freezing, const Target& target) {
  if (target.is_gpu() || freezing.inputs.empty()) return 0;
  const FrozenInputs frozen(graph, freezing.inputs);
  // A group of the depth must not span two taps, or its elements would be gathered.
  const auto takes = [&](const Node& node) {
    const Shape& weight = node.operands[1]->sizes();
    return node.groups() == 1 && node.type.dtype == DType::f32 && frozen.holds(node.operands[1]) &&
           (product(std::span(weight).subspan(2)) == 1 || proves_multiple(weight[1], WeightFormat::group));
  };
  const auto has = [&](FunctionRef<bool(const Node&)> is_wanted) {
    return std::ranges::any_of(graph.nodes,
                               [&](const auto& node) { return node->op == Prim::convolution && is_wanted(*node); });
  };
  // The depthwise template needs the pixels innermost, and loses more without that than the others gain.
  if (!has(takes) || has([](const Node& node) { return is_depthwise(node); })) return 0;
  predict_layouts(graph, takes);
  return lower(graph, &Convolution::for_packed_weights, takes);
}

}  // namespace fusee
