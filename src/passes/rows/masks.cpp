#include "passes/rows/masks.h"

#include <algorithm>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/shapes.h"
#include "passes/rows/row_selector.h"

namespace fusee {
namespace {

// Beside a key whose mask is above the second bound, one at or below the first gets a weight of exactly 0, unless
// their scores and biases differ by nearly as much as their masks. The first takes in BERT's -10,000, also in bf16.
constexpr double hidden = -9.9e3;
constexpr double clear = -1e3;

Tensor any_along(Tensor flags, FunctionRef<bool(int)> is_reduced) {
  Dims varying;
  const Node& whole = *flags.node;
  for (int dim = 0; dim < whole.rank(); ++dim) {
    if (!is_reduced(dim)) continue;
    may_vary_along(whole, whole.sizes(), dim) ? varying.push_back(dim) : void(flags = slice(flags, dim, 0, 1));
  }
  return varying.empty() ? flags : not_equal(reduce(cast(flags, DType::i32), varying, "max"), 0);
}

/// Other gathers take rows of a computed value, which may be a mask.
bool looks_up_table(const Node& node) {
  return node.op == Prim::gather && viewed(node.operands[0])->is(Family::source);
}

}  // namespace

Masks::Masks(Graph& graph) : graph_(graph) {
  // The counts of batches that are packed already.
  Shape counts;
  for (const auto& node : graph.nodes) {
    if (node->op == Prim::read) counts.push_back(node->size());
    const bool is_packed =
        std::ranges::any_of(counts, [&](const Sym& count) { return mentions(product(node->sizes()), count); });
    const auto follows = [&](const std::unordered_set<const Node*>& set) {
      return std::ranges::any_of(node->operands, [&](const Node* operand) { return set.contains(operand); });
    };
    const bool is_product = node->op == Prim::matmul || node->op == Prim::attention || node->op == Prim::convolution;
    if (is_product || is_packed || node->is(Family::storage) || node->is(Family::control) || follows(late_))
      late_.insert(node.get());
    if (is_float(node->type.dtype) && (is_product || looks_up_table(*node) || follows(learned_)))
      learned_.insert(node.get());
    if (node->op == Prim::input || follows(from_inputs_)) from_inputs_.insert(node.get());
  }
}

bool Masks::takes_learned_rows(const Node& node) const {
  const auto is_known_early = [&](const Node* index) { return is_early(index); };
  return node.op == Prim::gather && learned_.contains(node.operands[0]) &&
         std::ranges::all_of(std::span(node.operands).subspan(1), is_known_early);
}

std::optional<std::vector<const Node*>> Masks::sources_of(const Node* mask) const {
  std::vector<const Node*> sources;
  std::unordered_set<const Node*> seen;
  for (std::vector pending{mask}; !pending.empty();) {
    const Node* node = pending.back();
    pending.pop_back();
    if (!seen.insert(node).second) continue;
    if (!learned_.contains(node)) {
      if (!is_early(node)) return std::nullopt;
      sources.push_back(node);
    } else if (node->is(Family::view) || node->op == Prim::cast || node->op == Prim::add || node->op == Prim::where ||
               takes_learned_rows(*node)) {
      pending.insert(pending.end(), node->operands.begin(), node->operands.end());
    }
  }
  return sources;
}

bool Masks::hides_keys(const Node& attention) const {
  if (attention.op != Prim::attention || attention.operands.size() != 4) return false;
  const Node* mask = attention.operands[3];
  // The mask has one fill, and the causal rule needs minus infinity.
  if (mask->type.dtype == DType::boolean && attention.fill() > (attention.is_causal() ? -infinity : hidden))
    return false;
  return is_masked(mask);
}

bool Masks::is_masked(const Node* scores) const {
  const auto sources = sources_of(scores);
  return sources && std::ranges::any_of(*sources, [&](const Node* source) { return depends_on_input(source); });
}

Tensor Masks::copy_of(Node* node) {
  if (node->op == Prim::input) return traced_tensor(node);
  if (!copies_.contains(node)) {
    std::vector<Node*> operands = node->operands;
    for (Node*& operand : operands) operand = copy_of(operand).node;
    (copies_[node] = graph_.add(node->op, std::move(operands), node->attributes))->origin = node->origin;
  }
  return traced_tensor(copies_.at(node));
}

Tensor Masks::any_in_row(const Tensor& flags, const Axes& axes) {
  const SplitShape split = split_shape(flags.sizes(), axes);
  const Tensor any = any_along(reshape(flags, split.sizes), [&](int dim) { return !split.is_axis(dim); });
  const Shape sizes{split.sizes[split.sequence], split.sizes[split.token]};
  return split.sequence < split.token ? reshape(any, sizes) : transpose(reshape(any, {sizes[1], sizes[0]}), 0, 1);
}

/// Learned values count as moderate. That spares computing them for the padded batch.
Tensor Masks::is_above(Node* mask, double bound) {
  const auto operand = [&](int which) { return is_above(mask->operands[which], bound); };
  if (const std::optional<double> number = mask->number())
    return full({DType::boolean, mask->sizes()}, *number > bound);
  if (!learned_.contains(mask)) return ~less_equal(cast(copy_of(mask), compute_type(mask->type.dtype)), bound);
  if (mask->is(Family::view)) return traced_tensor(graph_.replay(*mask, operand(0).node));
  if (mask->op == Prim::cast) return operand(0);
  if (mask->op == Prim::add) return operand(0) & operand(1);
  if (mask->op == Prim::where) return where(copy_of(mask->operands[0]), operand(1), operand(2));
  if (takes_learned_rows(*mask)) {
    Tensors indices;
    for (Node* index : std::span(mask->operands).subspan(1)) indices.push_back(copy_of(index));
    return gather(operand(0), indices);
  }
  return full({DType::boolean, mask->sizes()}, true);
}

Tensor Masks::is_above(const Node& attention, double bound) {
  Node* mask = attention.operands[3];
  const Tensor above = mask->type.dtype != DType::boolean ? is_above(mask, bound)
                       : attention.fill() > bound         ? full(mask->type, true)
                                                          : copy_of(mask);
  return attention.is_causal() ? above & is_past(attention) : above;
}

Masks::Sight Masks::sight_of(const Node& attention, const std::optional<Axis>& sequence) {
  const Shape& sizes = attention.operands[3]->sizes();
  const int last = attention.rank() - 1;
  const auto sees_any = [&](double bound) {
    return any_along(is_above(attention, bound), [&](int dim) { return dim == last; });
  };
  const Axes queries{sequence, axis_at(sizes, last - 1)};
  Sight sight{any_in_row(is_above(attention, hidden), {sequence, axis_at(sizes, last)})};
  const bool is_all_or_nothing = attention.operands[3]->type.dtype == DType::boolean && attention.fill() == -infinity;
  sight.groping_queries = sight.blind_queries = full({DType::boolean, {sight.keys.size(0), sizes[last - 1]}}, false);
  if (!is_all_or_nothing) sight.groping_queries = any_in_row(sees_any(-infinity) & ~sees_any(clear), queries);
  if (!attention.zeroes_masked_rows()) sight.blind_queries = any_in_row(~sees_any(-infinity), queries);
  return sight;
}

void move_to_front(Graph& graph, size_t first) {
  const auto front = graph.nodes.begin() + std::ssize(graph.inputs());
  std::rotate(front, graph.nodes.begin() + static_cast<ptrdiff_t>(first), graph.nodes.end());
}

}  // namespace fusee
