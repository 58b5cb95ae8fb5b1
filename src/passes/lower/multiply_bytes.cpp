// With codes a and w, and zero points x and y, the sum of (a - x)(w - y) along a depth of K is
//   sum(a w) - x sum(w) - y (sum(a) - K x).
// Only the first term takes a product. The second follows from the weights alone, and symmetric ones have no third.
#include "passes/lower/multiply_bytes.h"

#include <algorithm>
#include <ranges>

#include "dispatch/trace.h"
#include "graph/index_values.h"
#include "graph/rewrite.h"
#include "graph/weight_format.h"
#include "graph/windows.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"
#include "passes/analysis/dequantized.h"
#include "passes/freeze/frozen_inputs.h"
#include "passes/freeze/packed_weights.h"
#include "passes/simplify/remove_dead_code.h"

namespace fusee {
namespace {

/// A shorter depth would be mostly padding.
constexpr int64_t least_depth = 8;
/// So many products of differences of bytes fit in 32 bits.
constexpr int64_t most_depth = INT32_MAX / (255 * 255);

/// One operand of a product, with the depth as its last dimension.
struct Factor {
  /// [count, depth].
  Tensor codes;
  int offset = 0;
  /// These are f32, and either [count, 1] or one number.
  std::optional<Tensor> zero;
  std::optional<Tensor> scale;
  /// Of the codes along the depth, as i32 [count, 1].
  Tensor sums;
};

Tensor sums_over(const Tensor& codes, const Dims& dims) { return reduce(cast(codes, DType::i32), dims, "sum"); }

Tensor as_matrix(const Tensor& x) {
  return reshape(x, {product(std::span(x.sizes()).first(x.rank() - 1)), x.size(-1)});
}

/// As [pixels of all images, taps and channels].
Tensor windows_for(const Node& convolution, Tensor image) {
  const Shape& filter = convolution.operands[1]->sizes();
  const Sym depth = image.size(1) * product(std::span(filter).subspan(2));
  for (int dim = 2; dim < convolution.rank(); ++dim) {
    const Sym& count = convolution.sizes()[dim];
    const Sym& step = convolution.steps()[dim - 2];
    image = filter[dim] == 1 ? slice(image, dim, 0, count, step)
                             : window(image, dim, count, step, filter[dim], convolution.dilations()[dim - 2]);
  }
  return reshape(permute(image, channels_last(image.rank())), {product(with_size(convolution.sizes(), 1, 1)), depth});
}

bool lies_along_rows(const Tensor& matrix) {
  Index second{0, 1};
  const Node* source = matrix.node;
  for (; source->is(Family::view); source = source->operands[0]) second = source_index(*source, second);
  return source->op == Prim::input && offset_of(second, source->strides()) == 1;
}

/// Of each row of one matrix with each row of the other. If that is frozen, `fold_weights` packs it only once.
Tensor sums_of_products(const Tensor& rows, const Tensor& columns) {
  return call_primitive(Prim::packed_matmul, {rows, pack_bytes(columns)},
                        {std::string(name_of(columns.dtype())), columns.size(0), Sym(0), false});
}

/// A product as the graph has it.
struct Product {
  Node* node = nullptr;
  Dequantized activations;
  Dequantized weights;
};

/// `aten::mm` of integers is a sum over dimension 1 of [rows, depth, columns]. This gives an operand of the `mul`
/// before it was repeated along `dim`.
Node* before_repeating(Node* operand, int dim) {
  if (operand->op == Prim::expand) operand = operand->operands[0];
  return operand->sizes()[dim] == 1 ? operand : nullptr;
}

std::optional<Product> as_product(Node& node) {
  Node* activations = nullptr;
  Node* weights = nullptr;
  Sym depth = 0;
  if (node.op == Prim::matmul && node.type.dtype == DType::f32) {
    activations = node.operands[0];
    weights = const_cast<Node*>(repeated_value(node.operands[1], 2));
    depth = activations->sizes().back();
  } else if (node.op == Prim::convolution && node.type.dtype == DType::f32 && node.groups() == 1) {
    activations = node.operands[0];
    weights = node.operands[1];
    depth = product(std::span(weights->sizes()).subspan(1));
  } else if (node.op == Prim::reduce && node.type.dtype == DType::i32 && node.rank() == 3 && node.dims() == Dims{1} &&
             node.kind() == "sum" && node.operands[0]->op == Prim::mul) {
    activations = before_repeating(node.operands[0]->operands[0], 2);
    weights = before_repeating(node.operands[0]->operands[1], 0);
    depth = node.operands[0]->sizes()[1];
  }
  if (activations == nullptr || weights == nullptr || !depth.is_constant() || depth.constant() < least_depth)
    return std::nullopt;
  const std::optional<Dequantized> left = as_dequantized(activations);
  const std::optional<Dequantized> right = as_dequantized(weights);
  if (!left || !right || product(activations->sizes()) == 0 || product(weights->sizes()) == 0) return std::nullopt;
  // Sums of integers wrap as eager's do, but would be rounded beside a zero point in f32.
  if (is_float(node.type.dtype) ? depth.constant() > most_depth : left->zero || right->zero) return std::nullopt;
  return Product{&node, *left, *right};
}

class Multiplier {
 public:
  Multiplier(Graph& graph, const Target& target, const Product& product)
      : graph_(graph),
        product_(product),
        node_(*product.node),
        // x86 multiplies bytes of which just one has a sign.
        activation_dtype_(target.byte_dots == Target::ByteDots::signed_quads ? DType::i8 : DType::u8) {}

  /// Empty if a scale or a zero point varies along the depth.
  std::optional<Factor> weights() const {
    return factor(product_.weights, DType::i8, [&](const Tensor& x) {
      if (node_.op != Prim::convolution) return transpose(reshape(x, {x.size(-2), x.size(-1)}), 0, 1);
      return reshape(permute(x, channels_last(x.rank())), {x.size(0), x.numel() / x.size(0)});
    });
  }

  std::optional<Factor> activations() const {
    if (node_.op != Prim::convolution)
      return factor(product_.activations, activation_dtype_,
                    [&](const Tensor& x) { return as_matrix(node_.op == Prim::reduce ? squeeze(x, {2}) : x); });
    std::optional<Tensor> image;
    std::optional<Factor> found = factor(product_.activations, activation_dtype_, [&](const Tensor& x) {
      image = image.value_or(x);
      return windows_for(node_, x);
    });
    // The windows overlap, so each pixel's channels are summed first.
    if (found) found->sums = sums_over(windows_for(node_, sums_over(*image, {1})), {1});
    return found;
  }

  Node* result(const Factor& activations, const Factor& weights, bool are_frozen) const {
    // One operand has to be packed. If live weights are the larger, and lie along the depth, that is the activations.
    const bool reads_weights_in_place = !are_frozen && node_.op != Prim::convolution &&
                                        lies_along_rows(weights.codes) &&
                                        activations.codes.size(0).hint() < weights.codes.size(0).hint();
    const Tensor sums = reads_weights_in_place ? transpose(sums_of_products(weights.codes, activations.codes), 0, 1)
                                               : sums_of_products(activations.codes, weights.codes);
    const Tensor values = finished(sums, activations, weights);
    if (node_.op != Prim::convolution) return reshape(values, node_.sizes()).node;
    const Dims order = channels_last(node_.rank());
    return permute(reshape(values, pick(node_.sizes(), order)), inverse_permutation(order)).node;
  }

 private:
  /// `arrange` makes the matrix from the operand. It is first called for the codes.
  std::optional<Factor> factor(const Dequantized& given, DType dtype,
                               FunctionRef<Tensor(const Tensor&)> arrange) const {
    // Flipping the highest bit adds 128 to a code with a sign, and takes that from one without.
    const int shift = given.codes->type.dtype == dtype ? 0 : dtype == DType::u8 ? 128 : -128;
    Tensor codes = traced_tensor(given.codes);
    if (shift != 0) codes = cast(codes, dtype) ^ shift;
    const int offset = given.offset + shift;
    codes = arrange(through(given.views, codes, offset));
    Factor factor{.codes = codes, .offset = offset, .sums = sums_over(codes, {1})};
    for (const auto& [term, each] : {std::pair(given.zero, &factor.zero), std::pair(given.scale, &factor.scale)}) {
      if (!term) continue;
      const std::span views = std::span(given.views).first(term->views);
      const bool is_padded = std::ranges::any_of(views, [](const Node* view) { return is_padding(*view); });
      // Padding is the zero point's code, so that has to be known.
      if (is_padded && each == &factor.zero) return std::nullopt;
      *each = one_number(term->value);
      if (*each) continue;
      const Tensor matrix = arrange(through(views, traced_tensor(term->value), 0));
      if (is_padded || !is_constant_along(matrix.node, 1)) return std::nullopt;
      *each = cast(slice(matrix, 1, 0, 1), DType::f32);
    }
    return factor;
  }

  static std::optional<Tensor> one_number(Node* value) {
    if (const std::optional<double> number = value->number()) return full({DType::f32}, *number);
    if (product(viewed(value)->sizes()) != 1) return std::nullopt;
    return cast(reshape(traced_tensor(viewed(value)), {}), DType::f32);
  }

  Tensor through(std::span<const Node* const> views, const Tensor& x, int padding) const {
    Node* value = x.node;
    for (const Node* view : std::views::reverse(views))
      value = is_padding(*view)
                  ? graph_.add(view->op, {graph_.full({x.dtype(), view->sizes()}, padding), value}, view->attributes)
                  : graph_.replay(*view, value);
    return traced_tensor(value);
  }

  static Tensor finished(Tensor sums, const Factor& activations, const Factor& weights) {
    const auto as_row = [](const Tensor& x) { return x.rank() == 0 ? x : transpose(x, 0, 1); };
    const int64_t depth = weights.codes.size(1).constant();
    Tensor row_sums = activations.sums - depth * activations.offset;
    if (activations.offset != 0) sums = sums - as_row(weights.sums * activations.offset);
    if (weights.offset != 0) sums = sums - row_sums * weights.offset;
    if (!activations.zero && !weights.zero && !activations.scale && !weights.scale) return sums;

    Tensor values = cast(sums, DType::f32);
    row_sums = cast(row_sums, DType::f32);
    if (activations.zero) {
      values = values - *activations.zero * as_row(cast(weights.sums - depth * weights.offset, DType::f32));
      row_sums = row_sums - *activations.zero * depth;
    }
    if (weights.zero) values = values - row_sums * as_row(*weights.zero);
    if (activations.scale && weights.scale && activations.scale->rank() == 0)
      return values * as_row(*weights.scale * *activations.scale);
    if (activations.scale) values = values * *activations.scale;
    return weights.scale ? values * as_row(*weights.scale) : values;
  }

  Graph& graph_;
  const Product& product_;
  const Node& node_;
  const DType activation_dtype_;
};

}  // namespace

int multiply_bytes(Graph& graph, const Freezing& freezing, const Target& target) {
  if (std::ranges::none_of(graph.nodes, [](const auto& node) { return is_byte(node->type.dtype); })) return 0;
  const FrozenInputs frozen(graph, freezing.inputs);
  const TraceScope trace(graph);
  const int count = rewrite(graph, [&](Node& node) -> Node* {
    const std::optional<Product> product = as_product(node);
    if (!product || frozen.determines(&node)) return nullptr;
    const Multiplier multiplier(graph, target, *product);
    const std::optional<Factor> weights = multiplier.weights();
    const std::optional<Factor> activations = weights ? multiplier.activations() : std::nullopt;
    return activations ? multiplier.result(*activations, *weights, frozen.determines(weights->codes.node)) : nullptr;
  });
  remove_dead_code(graph);
  return count;
}

}  // namespace fusee
