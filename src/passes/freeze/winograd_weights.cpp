#include "passes/freeze/winograd_weights.h"

#include <algorithm>

#include "graph/text.h"
#include "graph/windows.h"
#include "graph/winograd.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "passes/freeze/constant_table.h"
#include "passes/freeze/packed_weights.h"

namespace fusee {
namespace {

constexpr int taps = 3;
constexpr int direct = 0;

// Estimates, in the time of one multiplication. On ResNet-50's layers, tuning gains at most 6% over their choice.
/// Reading one weight from memory, which overlaps the products.
constexpr double weight_cost = 24;
/// Transforming one point of one channel or filter.
constexpr double transform_cost = 16;
/// The direct algorithm gathers each window, and the others turn the image twice.
constexpr double window_cost = 16;
constexpr double turning_cost = 24;

bool suits(const Node& node) {
  const Shape ones{1, 1};
  return node.op == Prim::convolution && node.type.dtype == DType::f32 && node.steps() == ones &&
         node.dilations() == ones && node.groups() == 1 && node.operands[1]->sizes()[2] == taps &&
         node.operands[1]->sizes()[3] == taps && product(node.sizes()).hint() > 0;
}

double cost_of(const Node& convolution, int side, int lanes) {
  const Shape& sizes = convolution.sizes();
  const auto example = [](const Sym& size) { return static_cast<double>(size.hint()); };
  const Sym& own_channels = convolution.operands[1]->sizes()[1];
  const int64_t batch = likely_batch(sizes[0]);
  const double pixels = example(batch * sizes[2] * sizes[3]);
  if (side == direct)
    return taps * taps * example(own_channels) *
           (example(sizes[1]) * std::max(pixels, weight_cost) + window_cost * pixels);
  const double channels = example(round_up(own_channels, lanes));
  const double filters = example(round_up(sizes[1], lanes));
  const double tiles = example(batch * ceil_div(sizes[2], side) * ceil_div(sizes[3], side));
  return (side + 2) * (side + 2) *
             (channels * filters * std::max(tiles, weight_cost) + transform_cost * tiles * (channels + filters)) +
         turning_cost * pixels * (channels + filters);
}

/// The convolution as a graph of its own, with the channels innermost, as its frozen neighbours have them.
std::string key_for(const Graph& graph, const Node& convolution) {
  Graph alone;
  alone.sizes = graph.sizes;
  std::vector<const Node*> paddings;
  const Node* image = convolution.operands[0];
  for (; is_padding(*image); image = image->operands[1]) paddings.insert(paddings.begin(), image);
  const auto by_pixels = [](const Node* node) { return strides_in_order(node->sizes(), channels_last(node->rank())); };
  Node* x = alone.input(image->type, by_pixels(image));
  Node* weight = alone.input(convolution.operands[1]->type, contiguous_strides(convolution.operands[1]->sizes()));
  for (const Node* padding : paddings)
    x = alone.add(padding->op, {alone.add(Prim::full, {}, padding->operands[0]->attributes), x}, padding->attributes);
  Node* result = alone.add(Prim::convolution, {x, weight}, convolution.attributes);
  alone.outputs = {alone.add(Prim::copy, {result}, {by_pixels(result)})};
  return to_text(alone);
}

/// For each point, what the three taps are multiplied by: its powers, over its distances from all other points.
std::vector<double> filter_transform(int side) {
  std::vector<double> points{0};
  for (const double point : winograd_points(side)) points.insert(points.end(), {point, -point});
  std::vector<double> factors;
  for (const double point : points) {
    double distances = 1;
    for (const double other : points) distances *= other == point ? 1 : point - other;
    factors.insert(factors.end(), {1 / distances, point / distances, point * point / distances});
  }
  factors.insert(factors.end(), {0, 0, 1});
  return factors;
}

}  // namespace

int choose_winograd_side(const Graph& graph, const Node& convolution, const Target& target, Sites* sites) {
  if (!suits(convolution)) return direct;
  std::vector<int> sides{direct, 2, 4};
  std::ranges::stable_sort(sides, {}, [&](int side) { return cost_of(convolution, side, target.lanes()); });
  if (sites == nullptr) return sides[0];
  std::vector<std::string> names;
  for (const int side : sides) names.push_back(side == direct ? "direct" : fmt::format("winograd {}", side));
  return sides[sites->visit(key_for(graph, convolution), nullptr).pick("algorithm", names)];
}

Tensors winograd_weights(const Tensor& weight, int side) {
  const std::vector<double> along_one = filter_transform(side);
  const int span = side + 2;
  std::vector<double> factors;
  for (int point = 0; point < span * span; ++point)
    for (int tap = 0; tap < taps * taps; ++tap)
      factors.push_back(along_one[point / span * taps + tap / taps] * along_one[point % span * taps + tap % taps]);
  const Tensor table = constant_table({DType::f64, {1, span * span, taps * taps}}, factors);
  const Sym& filters = weight.size(0);
  const Sym channels = round_up(weight.size(1), WeightFormat::group);
  const Tensor by_tap = transpose(reshape(cast(weight, DType::f64), {filters, weight.size(1), taps * taps}), 1, 2);
  const Tensor points =
      call_primitive(Prim::matmul, {broadcast_to(table, {filters, span * span, taps * taps}), by_tap});
  const Tensor padded = pad(cast(points, DType::f32), 2, 0, channels - weight.size(1), 0.0);
  return pack_weights(reshape(padded, {filters, span * span * channels}), weight_format("f32"),
                      WeightFormat::panel_width);
}

}  // namespace fusee
