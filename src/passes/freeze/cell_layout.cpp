#include "passes/freeze/cell_layout.h"

#include <ranges>

#include "graph/cells.h"
#include "graph/windows.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "passes/freeze/constant_table.h"

namespace fusee {
namespace {

constexpr int group = WeightFormat::group;
/// Scaling a cell's sums takes one instruction for each 32 to 48 that multiply. Longer cells would gain little, and let
/// an outlier blur more of its neighbours. AMX has to store its sums first, so there they are as long as can be.
constexpr int64_t usual_longest_cell = 192;
/// With fewer channels, most of a pixel's cell would be padding.
constexpr int64_t fewest_channels = 20;

/// Empty unless the rows are windows of an image that is quantised pixel by pixel.
std::vector<const Node*> views_of_cells(const Node& rows) {
  const std::vector<const Node*> views = views_of_image(rows);
  return !views.empty() && views[0]->sizes()[1].hint() >= fewest_channels ? views : std::vector<const Node*>();
}

int64_t cell_for(int64_t values, int64_t longest) {
  const int64_t padded = round_up(values, group).constant();
  const bool is_odd = padded / group % 2 == 1;
  for (int64_t cell = usual_longest_cell + group; is_odd && cell >= std::min<int64_t>(padded, 96); cell -= 2 * group)
    if (padded % cell == 0) return cell;
  int64_t cell = longest;
  while (round_up(padded, 2 * group) % cell != 0) cell -= 2 * group;
  return cell;
}

/// Multiplies each run of the last dimension by the rotation, or by its transpose, and by `factor`.
Tensor rotated(const Tensor& x, int size, bool is_transposed, float factor) {
  std::vector<float> entries;
  for (int row = 0; row < size; ++row)
    for (int column = 0; column < size; ++column)
      entries.push_back(factor *
                        static_cast<float>(rotation_sign(is_transposed ? column : row) * hadamard_sign(row, column)));
  const Tensor rotation = constant_table({DType::f32, {size, size}}, entries);
  return reshape(call_primitive(Prim::matmul, {reshape(x, {product(x.sizes()) / size, size}), rotation}), x.sizes());
}

}  // namespace

bool has_few_channels(const Node& rows) { return has_windows(&rows) && views_of_cells(rows).empty(); }

CellLayout choose_cells(const Node& rows, const WeightFormat& format, const Target& target, bool is_convolution) {
  const std::vector<const Node*> views = views_of_cells(rows);
  const int64_t run = (views.empty() ? rows.sizes().back() : views[0]->sizes()[1]).constant();
  // Weights with a scale for each cell leave the target no choice.
  const bool is_free = !format.has_cell_scales();
  const auto cell =
      static_cast<int>(cell_for(run, is_free && target.has_matrix_unit ? longest_cell : usual_longest_cell));
  // Without VNNI, x86 leaves activations a bit less, which short cells make up for in part.
  const bool is_short = is_free && target.byte_dots == Target::ByteDots::pairs;
  // A convolutional network's channels are normalised and few, so rotating would cost more and gain less.
  return {run, is_short ? rotation_size(cell) : cell, !is_convolution};
}

Node* in_cells(Graph& graph, Node* rows, const CellLayout& layout, const WeightFormat& format) {
  const auto quantized = [&](Node* values) {
    const Shape& sizes = values->sizes();
    Node* matrix = graph.reshape(values, {product(std::span(sizes).first(sizes.size() - 1)), sizes.back()});
    return graph.add(Prim::to_cells, {matrix},
                     {Sym(layout.cell), layout.rotates, Sym(format.has_sign() ? 0 : format.zero)});
  };
  const std::vector<const Node*> views = views_of_cells(*rows);
  if (views.empty()) return quantized(rows);

  Node* image = views.back()->operands.back();
  const Dims order = channels_last(image->rank());
  Node* view = quantized(graph.permute(image, order));
  const Sym words = view->sizes()[1];
  view =
      graph.permute(graph.reshape(view, pick(with_size(image->sizes(), 1, words), order)), inverse_permutation(order));
  for (const Node* link : std::views::reverse(views))
    view = link->is(Family::view)
               ? graph.replay(*link, view)
               : graph.add(link->op, {graph.full({DType::i32, with_size(link->sizes(), 1, words)}, 0), view},
                           link->attributes);
  const Sym taps = rows->sizes().back() / layout.run;
  const Shape& sizes = rows->sizes();
  return graph.reshape(graph.permute(view, channels_last(view->rank())),
                       {product(std::span(sizes).first(sizes.size() - 1)), taps * words});
}

Tensor weights_for_cells(const Tensor& matrix, const CellLayout& layout) {
  const Sym runs = matrix.size(1) / layout.run;
  const Sym length = round_up(layout.run, layout.cell);
  const Tensor by_runs = reshape(cast(matrix, DType::f32), {matrix.size(0), runs, layout.run});
  const Tensor padded = reshape(pad(by_runs, 2, 0, length - layout.run, 0.0), {matrix.size(0), runs * length});
  const int size = rotation_size(layout.cell);
  return layout.rotates ? rotated(padded, size, false, 1.0F / static_cast<float>(size)) : padded;
}

Tensor weights_from_cells(const Tensor& weights, const CellLayout& layout) {
  const Tensor padded = layout.rotates ? rotated(weights, rotation_size(layout.cell), true, 1) : weights;
  return slice(padded, padded.rank() - 1, 0, layout.run);
}

}  // namespace fusee
