// The algorithms keep the channels innermost where they can, so that neighbouring layers agree on their layout.
#include "passes/lower/lower_convolution.h"

#include <algorithm>

#include "core/counters.h"
#include "dispatch/trace.h"
#include "graph/rewrite.h"
#include "graph/windows.h"
#include "ops/shapes.h"
#include "passes/freeze/frozen_inputs.h"
#include "passes/freeze/winograd_weights.h"
#include "passes/lower/choose_layouts.h"

namespace fusee {
namespace {

enum class Algorithm : uint8_t {
  /// The windows of each pixel, times the weights.
  matmul,
  /// Its transpose, which reads live weights where they lie, and has its lanes along the pixels.
  transposed_matmul,
  winograd,
  /// The CPU's kernel for groups that are no wider than two vectors.
  depthwise,
  /// A reduction, whose lanes can run along the pixels.
  sum_of_windows,
};

/// With fewer channels and filters than this, lanes along them would be idle for the most part.
constexpr int64_t fewest_channels = 8;
/// A depthwise convolution with several filters for each channel becomes as many kernels.
constexpr int64_t most_filters_per_channel = 8;
/// The depthwise kernel unrolls a row of taps.
constexpr int64_t most_taps_in_a_row = 64;
/// It also copies all the pixels that a window spans, however few of them are taps.
constexpr int64_t widest_window = 8192;

struct Plan {
  Algorithm algorithm = Algorithm::matmul;
  int winograd_side = 0;
  /// If the weights are frozen: new inputs with them in the form that the algorithm reads.
  Tensors packed;
};

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

/// A copy, unless it lies so already. Padding stays outside that, since a kernel adds it for nothing.
Node* with_channels_last(Graph& graph, Node* x) {
  if (x->innermost_dim() == 1) return x;
  if (is_padding(*x))
    return graph.add(x->op, {x->operands[0], with_channels_last(graph, x->operands[1])}, x->attributes);
  return graph.add(Prim::copy, {x}, {strides_in_order(x->sizes(), channels_last(x->rank()))});
}

class Convolution {
 public:
  Convolution(Graph& graph, const Node& node, const Target& target)
      : graph_(graph),
        node_(node),
        target_(target),
        spatial_(node.rank() - 2),
        pixels_(node.sizes().begin() + 2, node.sizes().end()),
        taps_(node.operands[1]->sizes().begin() + 2, node.operands[1]->sizes().end()),
        batch_(node.sizes()[0]),
        groups_(node.groups()),
        channels_(node.operands[1]->sizes()[1]),
        filters_(node.operands[1]->sizes()[0] / groups_),
        depth_(channels_ * product(taps_)) {}

  Plan plan(FrozenInputs& frozen, bool allows_winograd, Sites* sites) const {
    Plan plan{algorithm()};
    const Node* weight = node_.operands[1];
    if (target_.is_gpu() || frozen.determines(&node_)) return plan;
    if (!frozen.holds(weight))
      return plan.algorithm == Algorithm::matmul && (has_few_pixels() || stands_alone())
                 ? Plan{Algorithm::transposed_matmul}
                 : plan;
    const auto pack = [&](FunctionRef<Tensors(const Tensor&)> make) {
      plan.packed = frozen.add_packing({weight}, [&](const Tensors& weights) { return make(weights[0]); });
    };
    // Winograd's weights are floats, and more of them.
    if (plan.algorithm == Algorithm::matmul && allows_winograd && !frozen.are_quantized(weight))
      plan.winograd_side = choose_winograd_side(graph_, node_, target_, sites);
    if (plan.winograd_side != 0) {
      plan.algorithm = Algorithm::winograd;
      pack([&](const Tensor& each) { return winograd_weights(each, plan.winograd_side); });
    } else if (plan.algorithm == Algorithm::depthwise) {
      pack([&](const Tensor& each) { return depthwise_weights(each); });
    } else if (plan.algorithm == Algorithm::matmul && groups_ != 1) {
      // One group's weights are left to `freeze_weights`, which can quantise them.
      pack([&](const Tensor& each) { return Tensors{as_matrices(each, true)}; });
    }
    return plan;
  }

  Node* lower(const Plan& plan) const {
    switch (plan.algorithm) {
      case Algorithm::matmul:
        return as_matmul(plan.packed);
      case Algorithm::transposed_matmul:
        return as_transposed_matmul();
      case Algorithm::winograd:
        counter("rewrites.use_winograd") += 1;
        return graph_.add(Prim::winograd, {node_.operands[0], plan.packed[0].node},
                          {Sym(plan.winograd_side), filters_});
      case Algorithm::depthwise:
        counter("rewrites.depthwise_convolutions") += 1;
        return as_depthwise(plan.packed);
      default:
        return as_sum();
    }
  }

 private:
  Algorithm algorithm() const {
    const bool has_one_channel = channels_ == 1 && groups_ != 1;
    if (target_.is_gpu()) return has_one_channel ? Algorithm::sum_of_windows : Algorithm::matmul;
    const auto are_few = [](const Sym& count) { return proves_at_most(count, fewest_channels - 1); };
    if (are_few(channels_) && are_few(filters_ * (has_one_channel ? 1 : groups_)) && are_few(groups_))
      return Algorithm::sum_of_windows;
    if (suits_depthwise_kernel()) return Algorithm::depthwise;
    return groups_ != 1 && are_few(channels_) && are_few(filters_) ? Algorithm::sum_of_windows : Algorithm::matmul;
  }

  /// Whether transposing the windows and the result moves fewer elements than transposing the weights.
  bool has_few_pixels() const {
    const int64_t pixels = likely_batch(batch_) * product(pixels_).hint();
    return pixels * (depth_ + filters_).hint() < (depth_ * filters_).hint();
  }

  /// Whether it reads one of the graph's inputs and gives one of its outputs, both with the pixels innermost.
  bool stands_alone() const {
    const auto is_planar = [&](const Node* stored) {
      return stored->rank() == node_.rank() && stored->strides().back() == 1;
    };
    const Node* image = node_.operands[0];
    while (is_padding(*image)) image = image->operands[1];
    if (image->op != Prim::input || !is_planar(image)) return false;
    return std::ranges::any_of(graph_.outputs, [&](const Node* output) {
      if (output->op != Prim::copy || !is_planar(output)) return false;
      while (output != &node_ && (output->op == Prim::copy || output->is(Family::elementwise)))
        output = output->operands[0];
      return output == &node_;
    });
  }

  bool suits_depthwise_kernel() const {
    const auto are_fixed = [](const Shape& sizes) { return std::ranges::all_of(sizes, &Sym::is_constant); };
    if (groups_ == 1 || node_.type.dtype != DType::f32 || spatial_ < 1 || spatial_ > 2 || !are_fixed(taps_) ||
        !are_fixed(node_.steps()) || !are_fixed(node_.dilations()) || !are_fixed({channels_, filters_}) ||
        taps_.back().constant() > most_taps_in_a_row)
      return false;
    int64_t window = 1;
    for (int i = 0; i < spatial_; ++i) window *= ((taps_[i] - 1) * node_.dilations()[i] + node_.steps()[i]).constant();
    if (window > widest_window) return false;
    if (channels_ == 1) return filters_.constant() <= most_filters_per_channel;
    return filters_ == channels_ && 2 * target_.lanes() % channels_.constant() == 0;
  }

  /// The filters go innermost. With several for each channel, there is one result for each of those.
  Tensors depthwise_weights(const Tensor& weight) const {
    const int64_t count = (filters_ / channels_).constant();
    Tensors all;
    for (int64_t i = 0; i < count; ++i)
      all.push_back(permute(slice(weight, 0, i, groups_ * channels_, count), filters_last()));
    return all;
  }

  Dims filters_last() const {
    Dims order = all_dims(node_.rank());
    std::rotate(order.begin(), order.begin() + 1, order.end());
    return order;
  }

  Node* as_depthwise(const Tensors& packed) const {
    std::vector<Node*> parts;
    for (const Tensor& weight : packed.empty() ? depthwise_weights(traced_tensor(node_.operands[1])) : packed) {
      Node* stored = packed.empty() ? graph_.copy(weight.node) : weight.node;
      parts.push_back(graph_.add(Prim::convolution,
                                 {node_.operands[0], graph_.permute(stored, inverse_permutation(filters_last()))},
                                 node_.attributes));
    }
    if (parts.size() == 1) return parts[0];
    for (Node*& part : parts) part = graph_.reshape(part, joined({batch_, groups_, 1}, pixels_));
    return graph_.add(Prim::concat, parts, {Sym(2)});
  }

  Node* as_sum() const {
    // As [batch, groups, filters, pixels..., channels, taps...], without the channels if there is only one.
    const Shape terms = channels_ == 1 ? taps_ : joined({channels_}, taps_);
    const Shape all = joined(joined({batch_, groups_, filters_}, pixels_), terms);
    Node* windows = windows_of(node_.operands[0]);
    Dims order = all_dims(windows->rank());
    if (channels_ != 1) std::rotate(order.begin() + 2, order.begin() + 3, order.end() - spatial_);
    windows = graph_.reshape(graph_.permute(windows, order), with_size(all, 2, 1));
    Node* weight = graph_.reshape(node_.operands[1], joined(joined({1, groups_, filters_}, Shape(spatial_, 1)), terms));
    Node* products =
        graph_.add(Prim::mul, {graph_.add(Prim::expand, {windows}, {all}), graph_.add(Prim::expand, {weight}, {all})});
    const Dims dims = all_dims(products->rank());
    return graph_.add(Prim::reduce, {products},
                      {Shape(dims.end() - std::ssize(terms), dims.end()), std::string("sum")});
  }

  /// The matmul's batch. `freeze_weights` looks for a lone matrix, which on a GPU would gain nothing here.
  Shape matmul_batch() const { return groups_ == 1 && !target_.is_gpu() ? Shape{} : Shape{groups_}; }

  /// As [groups, depth, filters].
  Tensor as_matrices(const Tensor& weight, bool by_channels) const {
    const Tensor ordered = by_channels ? permute(weight, channels_last(weight.rank())) : weight;
    const int last = static_cast<int>(matmul_batch().size()) + 1;
    return transpose(reshape(ordered, joined(matmul_batch(), {filters_, depth_})), last - 1, last);
  }

  /// The pixels of all images are the rows.
  Node* as_matmul(const Tensors& packed) const {
    // A GPU moves 16 bytes at a time. Windows that slide by one pixel leave only the channels so aligned, and then both
    // operands must have those innermost, even at the price of a copy. A CPU's copies are left to `choose_layouts`.
    constexpr int64_t widest_load = 8;
    const bool by_channels = !target_.is_gpu() || (product(taps_) != 1 && proves_multiple(channels_, widest_load));
    const auto aligned = [&](Node* x) { return by_channels && target_.is_gpu() ? with_channels_last(graph_, x) : x; };
    Node* columns =
        packed.empty() ? as_matrices(traced_tensor(aligned(node_.operands[1])), by_channels).node : packed[0].node;
    // Without a dimension for the groups, `in_cells` can find the image.
    Node* windows = matmul_batch().empty() ? slid(node_.operands[0]) : windows_of(aligned(node_.operands[0]));
    Dims order = channels_last(windows->rank());
    if (!matmul_batch().empty()) {
      order = all_dims(windows->rank());
      std::swap(order[0], order[1]);
      std::rotate(order.begin() + 2, order.begin() + 3, by_channels ? order.end() : order.end() - spatial_);
    }
    Node* rows =
        graph_.reshape(graph_.permute(windows, order), joined(matmul_batch(), {batch_ * product(pixels_), depth_}));
    Node* sums = graph_.add(Prim::matmul, {rows, columns});
    if (!target_.is_gpu()) sums->layout = {groups_ == 1 ? Dims{0, 1} : Dims{1, 0, 2}};
    return graph_.permute(graph_.reshape(sums, {groups_, batch_, product(pixels_), filters_}), {1, 0, 3, 2});
  }

  /// Each image is a matrix of its own, unless it is a single pixel.
  Node* as_transposed_matmul() const {
    Node* windows = windows_of(node_.operands[0]);
    Dims taps_first = all_dims(windows->rank());
    std::rotate(taps_first.begin() + 3, taps_first.begin() + 3 + spatial_, taps_first.end());
    Node* columns = graph_.reshape(graph_.permute(windows, taps_first), {batch_, groups_, depth_, product(pixels_)});
    const Dims order = product(pixels_) == 1 ? Dims{3, 1, 2, 0} : all_dims(4);
    columns = graph_.permute(columns, order);
    Node* rows = graph_.add(Prim::expand, {graph_.reshape(node_.operands[1], {1, groups_, filters_, depth_})},
                            {Shape{columns->sizes()[0], groups_, filters_, depth_}});
    return graph_.permute(graph_.add(Prim::matmul, {rows, columns}), order);
  }

  /// As [batch, groups, channels, pixels..., taps...].
  Node* windows_of(Node* x) const {
    return graph_.reshape(slid(x), joined(joined({batch_, groups_, channels_}, pixels_), taps_));
  }

  /// As [batch, channels, pixels..., taps...], where taps of 1 may be missing.
  Node* slid(Node* x) const {
    for (int i = 0; i < spatial_; ++i) {
      const Sym& stride = node_.steps()[i];
      if (taps_[i] != 1 || (stride != 1 && !target_.is_gpu())) {
        x = graph_.add(Prim::window, {x}, {Sym(i + 2), pixels_[i], stride, taps_[i], node_.dilations()[i]});
      } else if (stride != 1) {
        x = graph_.add(Prim::slice, {x}, {Sym(i + 2), Sym(0), pixels_[i], stride});
      }
    }
    return x;
  }

  Graph& graph_;
  const Node& node_;
  const Target& target_;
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

}  // namespace

int lower_convolution(Graph& graph, const Freezing& freezing, const Target& target, bool allows_winograd,
                      Sites* sites) {
  std::vector<const Node*> convolutions;
  for (const auto& node : graph.nodes)
    if (node->op == Prim::convolution) convolutions.push_back(node.get());
  if (convolutions.empty()) return 0;
  if (target.is_gpu()) predict_gpu_layouts(graph);
  FrozenInputs frozen(graph, freezing.inputs);
  std::unordered_map<const Node*, Plan> plans;
  for (const Node* node : convolutions)
    plans[node] = Convolution(graph, *node, target).plan(frozen, allows_winograd && freezing.format.empty(), sites);

  const TraceScope trace(graph);
  const int count = rewrite(graph, [&](Node& node) -> Node* {
    if (!plans.contains(&node)) return nullptr;
    Node* lowered = graph.reshape(Convolution(graph, node, target).lower(plans.at(&node)), node.sizes());
    if (target.is_gpu()) lowered->layout = node.layout;
    return lowered;
  });
  // Dead as they are, they would reach the kernels if remove_dead_code were off.
  std::erase_if(graph.nodes, [&](const auto& node) { return plans.contains(node.get()); });
  return count;
}

}  // namespace fusee
